"""Checks of the arguments that every subject takes."""

import contextlib
import operator
from collections.abc import Hashable
from numbers import Integral
from typing import Any

from shardviz.errors import InputError
from shardviz.text import shorten


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(
    name: str, value: Any, least: int | None = 1, most: int | None = 2**63 - 1, fix: str = ""
) -> int:
    """`value` as an int, if it is a whole number in the range. None leaves that end open.

    >>> whole("ranks", 2.5, 1, 64)
    Traceback (most recent call last):
    shardviz.errors.InputError: ranks must be a whole number from 1 to 64, not 2.5.
    """
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        is_within = (least is None or least <= number) and (most is None or number <= most)
        if is_within and not isinstance(value, bool):
            return number
    if least is None:
        bounds = "" if most is None else f" of at most {most:,}"
    else:
        bounds = f" of at least {least:,}" if most is None else f" from {least:,} to {most:,}"
    given = shorten(repr(value), 80)
    raise InputError(f"{name} must be a whole number{bounds}, not {given}. {fix}".strip())


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. Text is refused, since "false" would be true."""
    if not isinstance(value, Hashable) or value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
