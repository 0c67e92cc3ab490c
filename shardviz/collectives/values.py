"""Gathering and broadcasting values."""

from numbers import Integral
from typing import Any

from shardviz.collectives.envelope import gather_values
from shardviz.collectives.groups import Group, rank_and_size
from shardviz.errors import InputError


def all_gather(value: Any, group: Group = None, *, allow_pickle: bool = False) -> list[Any]:
    """Every rank's value, as a list by rank, on every rank.

    >>> sv.collectives.all_gather({"name": "日本語", "rows": 2**70})
    [{'name': '日本語', 'rows': 1180591620717411303424}]

    Values are tensors and arrays (dtypes and shapes may differ by rank), numbers, `str`, `bytes`,
    `None`, and lists, tuples and dicts of these. Other objects need `allow_pickle=True` on every
    rank, which lets each rank run code on the others.
    """
    call = f"all_gather(allow_pickle={bool(allow_pickle)})"
    return gather_values(call, lambda: value, group, allow_pickle)


def broadcast(
    value: Any = None, src: int = 0, group: Group = None, *, allow_pickle: bool = False
) -> Any:
    """The value of rank `src`, on every rank.

    >>> sv.collectives.broadcast(0.1)
    0.1

    `src` counts within `group`. Only that rank needs a value, of any kind that `all_gather` takes.
    """
    rank, size = rank_and_size(group)
    is_rank = isinstance(src, Integral) and 0 <= src < size

    def share() -> Any:
        if not is_rank:
            raise InputError(f"src={src!r} is not a rank of the group. Choose 0 to {size - 1}.")
        return value if rank == src else ""  # an empty string takes no bytes

    call = f"broadcast(src={src}, allow_pickle={bool(allow_pickle)})"
    return gather_values(call, share, group, allow_pickle)[src]
