"""What one collective costs: one that Shardy chose, or one written out over groups of devices."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardviz.axes.model.mesh import Mesh, all_axes, index_on
from shardviz.axes.model.move import Move
from shardviz.axes.model.sharding import Sharding
from shardviz.axes.model.subaxes import Axes, after, common_prefix, ways
from shardviz.programs.shardy.snapshot import Transfer
from shardviz.programs.shardy.tensors import Tensors

# The collectives of a `shard_map` body.
EXPLICIT = {
    "stablehlo.all_gather": "all_gather",
    "stablehlo.all_reduce": "all_reduce",
    "stablehlo.all_to_all": "all_to_all",
    "stablehlo.collective_broadcast": "broadcast",
    "stablehlo.collective_permute": "permute",
    "stablehlo.reduce_scatter": "reduce_scatter",
}


class Price(NamedTuple):
    kind: str
    moved_bytes: int
    axes: tuple[str, ...]
    group_size: int
    before: str = ""


def price_transfer(tensors: Tensors, transfer: Transfer) -> Price | None:
    """None for a step that every rank takes alone, such as slicing its tile."""
    kind, source, target, reduced_text = transfer
    old, new = tensors.sharding(source), tensors.sharding(target)
    reduced: Axes = ()
    if kind == "all_reduce":
        reduced = tensors.axes(reduced_text, source)
    elif kind == "reduce_scatter":
        reduced = _leaving(new, old)
    moved = tensors.moved_bytes(source, target, reduced)
    if kind in ("local", "reshard"):
        # Shardy names no collective between two meshes, nor for uneven tiles that slices shift.
        if not moved:
            return None
        pattern = Move(source.shape, old, new).pattern.replace("-", "_")
        kind = pattern if pattern in ("all_gather", "all_to_all") else "permute"
    axes = reduced or _leaving(old, new)
    if kind == "permute" or not axes:
        names = {axis.name for axis in axes + _leaving(new, old)}
        every = all_axes(old.mesh)
        axes = tuple(a for a in every if a.name in names) if old.mesh == new.mesh else every
    before = str(tensors.summing(source, reduced))
    return Price(kind, moved, _names(old.mesh, (axis.name for axis in axes)), ways(axes), before)


def _leaving(old: Sharding, new: Sharding) -> Axes:
    """The axes that do not keep their place in their dim."""
    pairs = zip(old.dims, new.dims, strict=True)
    return tuple(axis for was, now in pairs for axis in after(was, common_prefix(was, now)) or ())


def _names(mesh: Mesh, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(set(names).__contains__, mesh.shape))


def price_groups(mesh: Mesh, kind: str, groups: np.ndarray, tile_bytes: int) -> Price:
    """`groups` has a row of ranks for each group, padded with -1, or a permute's pairs.

    `tile_bytes` is what each rank puts in.

    >>> price_groups(sv.axes.Mesh({"x": 2, "y": 2}), "all_reduce", np.array([[0, 2], [1, 3]]), 100)
    Price(kind='all_reduce', moved_bytes=400, axes=('x',), group_size=2, before='')
    """
    if not groups.size and kind != "permute":
        groups = np.arange(mesh.size)[None]
    sizes = (groups >= 0).sum(axis=1)
    members = np.where(groups >= 0, groups, groups[:, :1]) % mesh.size
    places = {axis: index_on(mesh, [axis])[members] for axis in all_axes(mesh)}
    axes = tuple(axis for axis, place in places.items() if (place != place[:, :1]).any())
    names = tuple(axis.name for axis in axes)
    if kind == "permute":
        return Price(
            kind, int((groups[:, 0] != groups[:, 1]).sum()) * tile_bytes, names, ways(axes)
        )
    tiles = (sizes - 1) * {"all_gather": sizes, "all_reduce": 2}.get(kind, 1)
    return Price(kind, int(tiles.sum()) * tile_bytes, names, int(sizes.max()))
