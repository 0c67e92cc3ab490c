"""DTensor's placements and device meshes, in and out. torch is imported only to make one."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardviz.axes.boxes import boxes_of
from shardviz.axes.limits import shown
from shardviz.axes.model.mesh import Mesh, all_axes
from shardviz.axes.model.shapes import as_shape, check_ndim
from shardviz.axes.model.sharding import Sharding, checked, laid_out
from shardviz.axes.model.subaxes import Axes, Axis, ways
from shardviz.axes.tuple_forms import check_whole_axes, needs_mesh
from shardviz.errors import InputError


class Placement(NamedTuple):
    """One of DTensor's, with no need of torch. It prints as the call that makes it."""

    kind: str  # the name of torch's class
    dim: int = 0
    split_factor: int = 1

    def arguments(self) -> tuple[tuple[int, ...], dict[str, int]]:
        options = {"split_factor": self.split_factor} if self.kind == "_StridedShard" else {}
        return (self.dim,) if self.kind.endswith("Shard") else (), options

    def __repr__(self) -> str:
        args, options = self.arguments()
        written = [*map(str, args), *(f"{name}={value}" for name, value in options.items())]
        return f"{self.kind}({', '.join(written)})"


def _is_torch(value: object, module: str, kind: str) -> bool:
    loaded = sys.modules.get(f"torch.distributed.{module}")
    return loaded is not None and isinstance(value, getattr(loaded, kind))


def is_device_mesh(value: object) -> bool:
    return _is_torch(value, "device_mesh", "DeviceMesh")


def is_dtensor(value: object) -> bool:
    return _is_torch(value, "tensor", "DTensor")


def is_placement(value: object) -> bool:
    return _is_torch(value, "tensor", "Placement")


def from_device_mesh(mesh: Any) -> Mesh:
    names = mesh.mesh_dim_names or [f"dim_{dim}" for dim in range(mesh.ndim)]
    shape = dict(zip(names, mesh.mesh.shape, strict=True))
    return Mesh(shape, device_ids=mesh.mesh.flatten().tolist())


def as_placement(value: Any) -> Placement:
    if not is_placement(value):
        raise InputError(f"{shown(value)} is among placements, but is none. Write Replicate().")
    if value.is_replicate():
        return Placement("Replicate")
    if not value.is_partial():
        split = getattr(value, "split_factor", 1)
        return Placement("Shard" if split == 1 else "_StridedShard", value.dim, split)
    if value.reduce_op != "sum":
        raise InputError(
            f"{value!r} cannot be expressed: an unreduced axis is a pending sum. "
            "Partial() holds and moves the same bytes."
        )
    return Placement("Partial")


def from_placements(
    placements: Sequence[Placement], mesh: Mesh | None, ndim: int | None
) -> Sharding:
    mesh = needs_mesh(mesh)
    axes = all_axes(mesh)
    if len(placements) != len(axes):
        raise InputError(
            f"The mesh has {len(axes)} axes, so it takes {len(axes)} placements, one for each; "
            f"got {list(placements)}."
        )
    if ndim is None:
        raise InputError("Placements do not say how many dims the tensor has. Pass ndim=.")
    dims: list[Axes] = [()] * ndim
    unreduced: Axes = ()
    # A strided shard's place in its dim depends on the shards that come later in the mesh.
    for axis, placement in reversed(list(zip(axes, placements, strict=True))):
        if placement.kind == "Partial":
            unreduced = (axis, *unreduced)
        elif placement.kind != "Replicate":
            if not -ndim <= placement.dim < ndim:
                raise InputError(f"{placement!r} names a dim that a {ndim}-dim tensor lacks.")
            dims[placement.dim] = _inserted(dims[placement.dim], axis, placement)
    return checked(replace(laid_out(mesh, tuple(dims), unreduced, True), _notation="dtensor"))


def _inserted(later: Axes, axis: Axis, placement: Placement) -> Axes:
    split = placement.split_factor
    for position in range(len(later) + 1):
        if ways(later[:position]) == split:
            return (*later[:position], axis, *later[position:])
    fitting = sorted({ways(later[:position]) for position in range(len(later) + 1)})
    raise InputError(
        f"{placement!r} gives each rank separate stripes of dim {placement.dim}, and a tile is one "
        f"block. The later shards of that dim explain a split_factor in {fitting} only. "
        f"View the dim as two, the first of length {split}, and shard the second."
    )


def check_no_stripes(sharding: Sharding, shape: Sequence[int]) -> None:
    """Refuse an uneven strided shard, whose ranks need not hold what one cut per axis gives."""
    for dim, (axes, length) in enumerate(zip(sharding.dims, shape, strict=True)):
        in_order = [axis for axis in all_axes(sharding.mesh) if axis in axes]
        if list(axes) != in_order and length % ways(axes[:-1]):
            raise InputError(
                f"Dim {dim} has a strided shard, and its length {length} is no multiple of "
                f"{ways(axes[:-1])}, so DTensor's shards need not be blocks. Pad it to a multiple."
            )


def _placements(sharding: Sharding) -> list[Placement]:
    check_whole_axes(sharding, "A DTensor placement")
    if sharding.open_dims:
        raise InputError(f"DTensor has no open dims. Remove each ? from {sharding}.")
    order = all_axes(sharding.mesh)
    found = dict.fromkeys(order, Placement("Replicate"))
    found.update(dict.fromkeys(sharding.unreduced, Placement("Partial")))
    for dim, axes in enumerate(sharding.dims):
        for position, axis in enumerate(axes):
            split = ways(a for a in axes[:position] if order.index(a) > order.index(axis))
            found[axis] = Placement("_StridedShard" if split > 1 else "Shard", dim, split)
    return list(found.values())


def placements_text(sharding: Sharding) -> str:
    return str(_placements(sharding))


def to_placements(sharding: Sharding, shape: Any) -> tuple[Any, ...]:
    from torch.distributed.tensor import placement_types

    calls = [(one.kind, *one.arguments()) for one in _placements(sharding)]
    if shape is not None:
        _check_same_cuts(sharding, as_shape(shape))
    return tuple(getattr(placement_types, kind)(*args, **options) for kind, args, options in calls)


def _check_same_cuts(sharding: Sharding, shape: tuple[int, ...]) -> None:
    check_ndim(shape, sharding)
    check_no_stripes(sharding, shape)
    ours, theirs = boxes_of(shape, sharding), boxes_of(shape, replace(sharding, _nested=True))
    for dim in np.flatnonzero((ours.stops != theirs.stops).any(axis=1)):
        parts = ways(sharding.dims[dim])
        raise InputError(
            f"DTensor cuts dim {dim} once per axis, Shardy once into {parts} parts, and as {parts} "
            f"does not divide {shape[dim]} their tiles differ. Pad it to a multiple of {parts}."
        )


def to_device_mesh(mesh: Mesh, device_type: str) -> Any:
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    ids = np.array(mesh.device_ids or range(mesh.size))
    if not dist.is_initialized() or ids.max() >= dist.get_world_size():
        raise InputError(
            f"This DeviceMesh needs a process group of at least {ids.max() + 1} ranks. "
            f"Make it on them, as in sv.Cluster({ids.max() + 1}).run(...)."
        )
    grid = ids.reshape(tuple(mesh.shape.values())).tolist()
    return DeviceMesh(device_type, grid, mesh_dim_names=tuple(mesh.shape))
