"""What a collective asks of the links between its ranks: bytes on each kind of link, and hops."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from shardviz.comm.kinds import Kind

_DIRECT = (Kind.SEND, Kind.RECV, Kind.PERMUTE)


class Spread(NamedTuple):
    """How a group lies over hosts.

    >>> Spread.of(range(0, 32, 2), ranks_per_host=8)
    Spread(size=16, hosts=4, per_host=4)
    """

    size: int
    hosts: int
    per_host: int  # on the host that has the fewest

    @classmethod
    def of(cls, ranks: Sequence[int], ranks_per_host: int) -> Self:
        counts = Counter(rank // ranks_per_host for rank in ranks)
        return cls(len(ranks), len(counts), min(counts.values(), default=0))


class LinkLoad(NamedTuple):
    """The bytes on the busiest link and network adapter, and the hops that follow each other."""

    link_bytes: float
    network_bytes: float
    link_hops: float
    network_hops: float


def bus_bytes(kind: str, size: int, tile_bytes: float) -> float:
    """What passes the busiest rank's link. Over the time taken, it is NCCL's bus bandwidth.

    The tile is what one rank passes; for a scatter it is one rank's piece.

    >>> bus_bytes("all_reduce", 4, 100), bus_bytes("all_gather", 4, 100)
    (150.0, 300)
    """
    if kind in (Kind.ALL_GATHER, Kind.GATHER, Kind.SCATTER):
        return (size - 1) * tile_bytes
    if kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL):
        return (2 if kind == Kind.ALL_REDUCE else 1) * (size - 1) * tile_bytes / size
    return 0 if kind == Kind.BARRIER else tile_bytes


def switched_route(kind: str, spread: Spread, tile_bytes: float) -> LinkLoad:
    """In hosts whose ranks share a switch, and have a network adapter each."""
    size, hosts, per_host = spread
    moved = bus_bytes(kind, size, tile_bytes)
    if kind in _DIRECT:
        return LinkLoad(moved, 0, 1, 0) if hosts == 1 else LinkLoad(0, moved, 0, 1)
    if kind in (Kind.ALL_TO_ALL, Kind.GATHER, Kind.SCATTER):  # a message for each peer, at once
        near = (per_host - 1) / (size - 1)
        return LinkLoad(moved * near, moved * (1 - near), hosts == 1, hosts > 1)
    # Rings: each rank of a host leads one ring out of it, through its own adapter.
    inside, between = (moved if size > hosts else 0), (moved / per_host if hosts > 1 else 0)
    if kind in (Kind.ALL_REDUCE, Kind.BARRIER):  # up and down a tree of hosts
        return LinkLoad(inside, between, 2 * (per_host - 1), 2 * math.ceil(math.log2(hosts)))
    return LinkLoad(inside, between, size - hosts, hosts - 1)


def torus_route(kind: str, size: int, dims: int, tile_bytes: float) -> LinkLoad:
    """On `dims` dims of a torus, each of which is a ring that carries data both ways."""
    if kind in _DIRECT:
        return LinkLoad(tile_bytes, 0, 1, 0)
    side = size ** (1 / dims)
    moved = bus_bytes(kind, size, tile_bytes)
    # An all-to-all's pieces go a quarter of the way round on average, along every dim.
    load = tile_bytes * side / 8 if kind == Kind.ALL_TO_ALL else 0
    hops = dims * side / 2 * (2 if kind == Kind.ALL_REDUCE else 1)
    return LinkLoad(max(moved / (2 * dims), load), 0, hops, 0)
