"""Every error that shardviz raises on purpose, and the checks and wording that they share."""

import difflib
import itertools
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any


class ShardvizError(Exception):
    """The base of `InputError` and `RankError`."""


class InputError(ShardvizError, ValueError):
    """Bad input. The message names the value, the cause and the cure."""


class RankError(ShardvizError):
    """A rank raised, died or hung. `rank` is the one to blame, or None if no single one is."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def unknown(what: str, value: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among the known ones.

    >>> print(unknown("method", "gigel", ["gigl", "sorted"]))
    Unknown method 'gigel'. Did you mean 'gigl'? Choose from 'gigl', 'sorted'.
    """
    names = [str(name) for name in known]
    close = difflib.get_close_matches(str(value), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(map(repr, names[:20]))
    rest = f" and {len(names) - 20} more" if len(names) > 20 else ""
    choices = f"Choose from {listed}{rest}." if names else "There are none to choose from."
    return InputError(f"Unknown {what} {value!r}.{hint} {choices}")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    """`value` as an int, if it is a whole number in the range."""
    if not is_whole(value) or not least <= value <= most:
        raise InputError(
            f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}."
        )
    return int(value)


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. Text is refused, since "false" would be true."""
    if not isinstance(value, Hashable) or value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def dtype_name(dtype: Any) -> str:
    """What torch's and numpy's dtypes, and their names, are all called."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def name_ranks(ranks: Iterable[int]) -> str:
    """Name some ranks, with runs folded.

    >>> name_ranks([3]), name_ranks([0, 1, 2, 5, 7, 8])
    ('rank 3', 'ranks 0-2, 5, 7-8')
    """
    ordered = sorted(ranks)
    runs = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(runs)}"
