"""How long a move takes on stated hardware: its reduction, and then its exchange."""

from functools import lru_cache

import numpy as np

from shardviz.axes.model.mesh import Mesh, all_axes, index_on
from shardviz.axes.model.move import Move, exchange_pattern
from shardviz.axes.model.subaxes import Axes, after, common_prefix, ways, without
from shardviz.comm.hardware import Hardware
from shardviz.comm.kinds import Kind


def move_seconds(move: Move, hardware: Hardware) -> float:
    """The rank that receives the most sets the time, in the group that crosses most hosts."""
    if not move.moved_bytes:
        return 0.0
    mesh, seconds = move.source.mesh, 0.0

    def collective(kind: Kind, axes: Axes, tile_bytes: float) -> float:
        group = _worst_group(mesh, axes, hardware.ranks_per_host)
        return hardware.collective_seconds(kind, group, tile_bytes, mesh.size)

    if ways(move.reduced_axes) > 1:
        kind = Kind.REDUCE_SCATTER if move.scattered else Kind.ALL_REDUCE
        seconds += collective(kind, move.reduced_axes, int(move.old.sizes().max()) * move.itemsize)
    if received := int(move.received_in_exchange().max()) * move.itemsize:
        axes, pattern = _exchanged_axes(move), exchange_pattern(move)
        if pattern == Kind.ALL_GATHER.pattern:
            return seconds + collective(Kind.ALL_GATHER, axes, received / (ways(axes) - 1))
        if pattern == Kind.ALL_TO_ALL.pattern:
            return seconds + collective(Kind.ALL_TO_ALL, axes, received / (1 - 1 / ways(axes)))
        return seconds + collective(Kind.PERMUTE, axes, received)
    return seconds


def least_seconds(moved_bytes: int, ranks: int, hardware: Hardware) -> float:
    """No move of so many bytes is quicker: all ranks share them, and use all links at once."""
    inside = hardware.link_bandwidth * hardware.link_efficiency * max(1, hardware.sharp_speedup)
    rate = inside * max(1, 2 * hardware.torus_dims)
    if ranks > hardware.ranks_per_host and not hardware.torus_dims:
        between = hardware.network_bandwidth * hardware.network_efficiency
        rate += between * (hardware.ranks_per_host if between > inside else 1)
    rate *= max([1.0, *dict(hardware.speedups).values()])
    return hardware.call_latency + moved_bytes / ranks / rate if moved_bytes else 0.0


def _exchanged_axes(move: Move) -> Axes:
    """A rank finds what it lacks on ranks that differ only along the axes that dims give up."""
    mesh = move.source.mesh
    pairs = zip(move.reduced.dims, move.target.dims, strict=True)
    lost = tuple(axis for old, new in pairs for axis in after(old, common_prefix(old, new)) or ())
    # An uneven tile can reach out of the one that it is sliced from.
    return lost if ways(lost) > 1 and mesh == move.target.mesh else all_axes(mesh)


@lru_cache(maxsize=256)
def _worst_group(mesh: Mesh, axes: Axes, ranks_per_host: int) -> list[int]:
    order = np.argsort(index_on(mesh, without(all_axes(mesh), axes) + axes))
    groups = np.sort(order.reshape(-1, ways(axes)))
    crossings = np.count_nonzero(np.diff(groups // ranks_per_host), axis=1)
    return groups[crossings.argmax()].tolist()
