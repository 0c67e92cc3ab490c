"""What a cluster is given: `PerRank` input, and options that are checked before anything starts."""

import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from shardviz.checks import is_whole, whole
from shardviz.errors import InputError, unknown

Item = TypeVar("Item")
MAX_RANKS = 1 << 16
_USUAL_PER_MACHINE = 8


class PerRank(Generic[Item]):
    """One item for each rank, in place of one input that shardviz distributes.

    >>> shares = sv.PerRank(["day0.parquet", "day1.parquet"])
    >>> len(shares), shares[1]
    (2, 'day1.parquet')

    A path is opened by the rank that gets it, so the file need only exist on that rank's machine.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        is_one_thing = isinstance(items, str | bytes | Mapping) or hasattr(items, "columns")
        if is_one_thing or not isinstance(items, Iterable):
            raise InputError(
                f"PerRank got one {type(items).__name__}. Give a list with an item for each rank."
            )
        self.items: tuple[Item, ...] = tuple(items)
        if not self.items:
            raise InputError("PerRank got no items. Give a list with an item for each rank.")

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __getitem__(self, rank: int) -> Item:
        return self.items[rank]

    def __repr__(self) -> str:
        return f"PerRank({list(self.items)!r})"


def checked_size(size: Any, what: str = "The number of ranks") -> int:
    fix = "Start a few ranks, and ask about a larger world with world_size=."
    return whole(what, size, 1, MAX_RANKS, fix if is_whole(size) and size > MAX_RANKS else "")


def checked_device(device: Any) -> str:
    if str(device) not in ("cpu", "cuda"):
        raise unknown("device", device, ["cpu", "cuda"])
    return str(device)


def checked_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise InputError(f"timeout={timeout!r} is not a time. Give seconds above 0, or None.")
    return float(timeout)


def checked_host(host: Any) -> str:
    if not isinstance(host, str) or host in ("", "0.0.0.0", "::"):
        raise InputError(
            f"host={host!r} is not an address that ranks can call. Give this machine's name or "
            "address on the network that it shares with them."
        )
    return host


def checked_per_machine(per_machine: Any, size: int) -> int:
    if per_machine is None:
        return max(count for count in range(1, _USUAL_PER_MACHINE + 1) if size % count == 0)
    count = checked_size(per_machine, "per_machine")
    if size % count:
        raise InputError(
            f"per_machine={count} does not divide {size} ranks ({size} % {count} = "
            f"{size % count}). Choose a divisor of {size}."
        )
    return count


def check_platform() -> None:
    if sys.platform == "win32":
        raise InputError("Ranks need Linux or macOS. On Windows, run shardviz under WSL.")
