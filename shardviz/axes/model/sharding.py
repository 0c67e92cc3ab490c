"""A sharding: which mesh axes split each dim of a tensor, and which notations can say so."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from shardviz.axes.model import export
from shardviz.axes.model.boxes import TileBoxes, tile_boxes
from shardviz.axes.model.export import Placement
from shardviz.axes.model.limits import MAX_NDIM, MAX_SHARDING_AXES, check_limit
from shardviz.axes.model.mesh import Mesh, all_axes, devices_in_order
from shardviz.axes.model.rule import Shape
from shardviz.axes.model.shapes import as_shape
from shardviz.axes.model.subaxes import Axes, axes_text, coexist, overlap, ways
from shardviz.errors import InputError


@dataclass(frozen=True, repr=False)
class Sharding:
    """Mesh axes for each dim, major first. Make one with `as_sharding`.

    >>> sharding = sv.axes.as_sharding(("x", None), mesh={"x": 4, "y": 2})
    >>> print(sharding)
    [{"x"}, {}]
    >>> sharding.to_tuple()
    ('x', None)

    No part of an axis is used twice among `dims`, `replicated` and `unreduced`, and all the parts
    of one axis fit one view of it. `open_dims` and `priorities` steer propagation only.
    """

    mesh: Mesh
    dims: tuple[Axes, ...]
    unreduced: Axes = ()
    replicated: Axes = ()
    open_dims: frozenset[int] = frozenset()
    priorities: tuple[tuple[int, int], ...] = ()  # (dim, priority)
    # DTensor splits a dim once per axis, which moves the borders of uneven tiles.
    _nested: bool = False
    # How the user wrote it: "shardy", "jax", "tuple" or "dtensor".
    _notation: str = field(default="shardy", compare=False)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def to_tuple(self) -> tuple[Any, ...]:
        """For each dim None, an axis name, or a tuple of names."""
        check_whole_axes(self, "A tuple")
        if self.unreduced or self.open_dims:
            raise InputError(
                f"A tuple cannot express the open dims or unreduced axes of {self}. "
                "Use to_partition_spec()."
            )
        return tuple(entries_of(self))

    def to_partition_spec(self) -> Any:
        """A `jax.sharding.PartitionSpec`."""
        check_jax_can_express(self)
        unreduced = (axis.name for axis in self.unreduced)
        return export.partition_spec(entries_of(self), self.open_dims, unreduced)

    def to_named_sharding(self, devices: Any = None) -> Any:
        """A `jax.sharding.NamedSharding` over `devices`, by default JAX's own."""
        spec = self.to_partition_spec()
        explicit = bool(self.unreduced)  # JAX leaves only explicit axes unreduced.
        mesh = export.jax_mesh(self.mesh.shape, devices_in_order(self.mesh), devices, explicit)
        return export.named_sharding(mesh, spec)

    def to_placements(self, shape: Any = None) -> tuple[Any, ...]:
        """DTensor placements. Given `shape`, refuses if DTensor would split it at other places."""
        placements = placements_of(self)
        if shape is not None:
            _check_same_tiles(self, as_shape(shape))
        return tuple(placement.to_torch() for placement in placements)

    def __str__(self) -> str:
        dims = list(map(axes_text, self.dims))
        for dim in self.open_dims:
            dims[dim] = dims[dim][:-1] + (", ?}" if self.dims[dim] else "?}")
        for dim, priority in self.priorities:
            dims[dim] += f"p{priority}"
        text = f"[{', '.join(dims)}]"
        for word, axes in (("replicated", self.replicated), ("unreduced", self.unreduced)):
            if axes:
                text += f", {word}={axes_text(axes)}"
        return text

    __repr__ = __str__


def tiling_axes(sharding: Sharding) -> Axes:
    """Every axis that shards a dim."""
    return tuple(axis for axes in sharding.dims for axis in axes)


def boxes_of(shape: Shape, sharding: Sharding) -> TileBoxes:
    return tile_boxes(shape, sharding.mesh, sharding.dims, sharding._nested)


def laid_out(mesh: Mesh, dims: tuple[Axes, ...], unreduced: Axes, nested: bool) -> Sharding:
    """A sharding with nothing in it but what places data."""
    return Sharding(mesh, dims, unreduced, _nested=nested and any(len(axes) > 1 for axes in dims))


def checked(sharding: Sharding) -> Sharding:
    """The sharding, if it keeps its invariants."""
    check_limit("The number of dims", sharding.ndim, MAX_NDIM)
    places = [(f"dim {dim}", axes) for dim, axes in enumerate(sharding.dims)]
    places += [("replicated", sharding.replicated), ("unreduced", sharding.unreduced)]
    uses = [(place, axis) for place, axes in places for axis in axes]
    check_limit("The number of axes in a sharding", len(uses), MAX_SHARDING_AXES)
    for (here, a), (there, b) in combinations(uses, 2):
        if a == b:
            where = f"twice in {here}" if here == there else f"in {here} and again in {there}"
            raise InputError(f"{a} is used {where}. An axis can be used once: remove one.")
        if overlap(a, b):
            raise InputError(
                f"{a} in {here} overlaps {b} in {there}: the ranges [{a.pre_size}, {a.end}) and "
                f"[{b.pre_size}, {b.end}) meet. Use parts of the axis that are apart."
            )
        if not coexist(a, b):
            bounds = sorted((a.pre_size, a.end, b.pre_size, b.end))
            raise InputError(
                f"{a} in {here} cannot coexist with {b} in {there}: each of the bounds {bounds} "
                "must divide the next. Take both from one way of splitting the axis."
            )
    for dim, priority in sharding.priorities:
        if not sharding.dims[dim] and dim not in sharding.open_dims:
            raise InputError(
                f"Dim {dim} is empty and closed, so its priority p{priority} means nothing. "
                "Remove it, or open the dim with {?}."
            )
    return sharding


def check_ndim(shape: Shape, sharding: Sharding) -> None:
    if len(shape) != sharding.ndim:
        raise InputError(
            f"The sharding {sharding} has {sharding.ndim} dims, but the shape {shape} has "
            f"{len(shape)}. Give each dim one entry."
        )


def check_whole_axes(sharding: Sharding, form: str) -> None:
    """Refuse what only Shardy's text can say."""
    for axis in (*tiling_axes(sharding), *sharding.unreduced):
        if axis.size != axis.whole:
            raise InputError(
                f"{form} names whole mesh axes, so it cannot express the sub-axis {axis}. Split "
                f"that axis of the mesh so that the part of size {axis.size} has its own name."
            )
    if sharding.priorities or sharding.replicated:
        plain = replace(sharding, priorities=(), replicated=())
        raise InputError(
            f"{form} has no priorities and no list of replicated axes, which steer Shardy's "
            f"propagation. The same layout without them is {plain}."
        )


def entries_of(sharding: Sharding) -> list[Any]:
    names = [tuple(axis.name for axis in axes) for axes in sharding.dims]
    return [entry[0] if len(entry) == 1 else entry or None for entry in names]


def check_jax_can_express(sharding: Sharding) -> None:
    check_whole_axes(sharding, "A PartitionSpec")
    for dim in sorted(sharding.open_dims):
        if sharding.dims[dim]:
            raise InputError(
                f"In a PartitionSpec a dim is either fixed or unconstrained, but dim {dim} has "
                f"{axes_text(sharding.dims[dim])} and is open too. Remove the ? or the axes."
            )


def placements_of(sharding: Sharding) -> list[Placement]:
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


def check_no_stripes(sharding: Sharding, shape: Sequence[int]) -> None:
    """Refuse an uneven strided shard, whose ranks need not hold what one split per axis gives."""
    for dim, (axes, length) in enumerate(zip(sharding.dims, shape, strict=True)):
        in_order = [axis for axis in all_axes(sharding.mesh) if axis in axes]
        if list(axes) != in_order and length % ways(axes[:-1]):
            raise InputError(
                f"Dim {dim} has a strided shard, and its length {length} is no multiple of "
                f"{ways(axes[:-1])}, so DTensor's shards need not be blocks. Pad it to a multiple."
            )


def _check_same_tiles(sharding: Sharding, shape: Shape) -> None:
    check_ndim(shape, sharding)
    check_no_stripes(sharding, shape)
    ours, theirs = boxes_of(shape, sharding), boxes_of(shape, replace(sharding, _nested=True))
    for dim in np.flatnonzero((ours.stops != theirs.stops).any(axis=1)):
        parts = ways(sharding.dims[dim])
        raise InputError(
            f"DTensor splits dim {dim} once per axis, Shardy once into {parts} parts, and as "
            f"{parts} does not divide {shape[dim]} their tiles differ. Pad it to a multiple of "
            f"{parts}."
        )
