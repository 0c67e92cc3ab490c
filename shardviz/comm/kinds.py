"""The kinds of collective, and the least that each must move."""

from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    PERMUTE = "permute"
    BROADCAST = "broadcast"
    SCATTER = "scatter"
    GATHER = "gather"
    REDUCE = "reduce"
    SEND = "send"
    RECV = "recv"
    BARRIER = "barrier"

    @property
    def pattern(self) -> str:
        """As prose and a plan's `pattern` write it: "all-reduce"."""
        return self.replace("_", "-")


def group_bytes(kind: str, size: Any, tile_bytes: Any) -> Any:
    """What a group of `size` ranks receives in all, when each passes `tile_bytes`.

    For a scatter the tile is one rank's piece. Arrays of sizes or bytes give an array.

    >>> group_bytes(Kind.ALL_REDUCE, 4, 100), group_bytes(Kind.ALL_GATHER, 4, 100)
    (600, 1200)
    """
    if kind == Kind.ALL_GATHER:
        return size * (size - 1) * tile_bytes
    passes = 2 if kind == Kind.ALL_REDUCE else 1  # a reduce-scatter, then an all-gather
    return passes * (size - 1) * tile_bytes


def reduction_share(size: int, summed: Any, kept: Any) -> Any:
    """What one rank receives in a reduction, if it adds up `summed` elements and ends with `kept`.

    A reduce-scatter keeps only what it summed, and an all-reduce gathers the rest of the tile.

    >>> reduction_share(4, 25, 100) * 4 == group_bytes(Kind.ALL_REDUCE, 4, 100)
    True
    """
    return (size - 1) * summed + kept - summed
