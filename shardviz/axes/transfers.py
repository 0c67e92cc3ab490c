"""Who sends what to whom in a move. The plan's traffic and the ranks' sends both follow this."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardviz.axes.limits import CACHED_NUMBERS, MAX_TRAFFIC_RANKS
from shardviz.axes.model.mesh import all_axes, index_on
from shardviz.axes.model.move import Move
from shardviz.axes.model.sharding import tiling_axes
from shardviz.axes.model.subaxes import ways, without
from shardviz.errors import InputError


class Transfers(NamedTuple):
    """Sends from rank to rank, one at each index. No pair of ranks is there twice."""

    sources: np.ndarray
    targets: np.ndarray
    elements: np.ndarray


def reduction_groups(move: Move) -> np.ndarray:
    """The ranks that add up each tile, a group in each row."""
    mesh, axes = move.source.mesh, move.reduced_axes
    order = np.argsort(index_on(mesh, without(all_axes(mesh), axes) + axes))
    return order.reshape(-1, ways(axes))


def reduction_transfers(move: Move) -> Iterator[Transfers]:
    """Each rank is sent its group's shares of its part, and in an all-reduce the others' sums."""
    groups = reduction_groups(move)
    for shift in range(1, groups.shape[1]):
        sources, targets = groups.ravel(), np.roll(groups, shift, axis=1).ravel()
        sums = 0 if move.scattered else move.summed[sources]
        yield Transfers(sources, targets, move.summed[targets] + sums)


def exchange_transfers(move: Move) -> Iterator[Transfers]:
    """For each distinct tile, who needs a part of it. Its replicas take turns at sending."""
    if not move.received_in_exchange().any():
        return
    mesh = move.source.mesh
    # Ranks that differ along an axis that stays unreduced hold different values.
    summand = index_on(mesh, move.target.unreduced)
    tile = index_on(mesh, move.target.unreduced + tiling_axes(move.reduced))
    cut = [dim for dim, axes in enumerate(move.reduced.dims) if axes]
    uncut = np.delete(move.new.stops - move.new.starts, cut, axis=0).prod(axis=0)

    @lru_cache(CACHED_NUMBERS // mesh.size)
    def overlap(dim: int, start: int, stop: int) -> np.ndarray:
        low, high = np.maximum(move.new.starts[dim], start), np.minimum(move.new.stops[dim], stop)
        return np.maximum(high - low, 0)

    for replicas in np.argsort(tile, kind="stable").reshape(tile.max() + 1, -1):
        needed = np.where(summand == summand[replicas[0]], uncut, 0)
        for dim in cut:
            needed *= overlap(
                dim, move.middle.starts[dim, replicas[0]], move.middle.stops[dim, replicas[0]]
            )
        needed[replicas] = 0
        targets = np.flatnonzero(needed)
        yield Transfers(replicas[np.arange(len(targets)) % len(replicas)], targets, needed[targets])


def traffic_table(moves: Iterable[Move], ranks: int, run: int = 1) -> np.ndarray:
    """Bytes by [source, target], each summed over runs of `run` neighbouring ranks."""
    if ranks > MAX_TRAFFIC_RANKS:
        raise InputError(
            f"Traffic is listed pair by pair for up to {MAX_TRAFFIC_RANKS:,} ranks, and the mesh "
            f"has {ranks:,}. Use .loads for what each rank receives."
        )
    side = -(-ranks // run)
    moves = [move for move in moves if move.moved_bytes]
    fits = sum(move.moved_bytes for move in moves) < 2**63
    table = np.zeros(side * side, np.int64 if fits else np.float64)
    for move, copies in Counter(moves).items():
        size = table.dtype.type(move.itemsize * copies)
        for phase in (reduction_transfers, exchange_transfers):
            for sources, targets, elements in phase(move):
                np.add.at(table, sources // run * side + targets // run, elements * size)
    return table.reshape(side, side)
