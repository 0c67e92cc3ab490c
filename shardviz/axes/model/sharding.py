"""A sharding: which mesh axes cut each dim of a tensor."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from shardviz.axes.limits import MAX_NDIM, MAX_PIECES, check_limit
from shardviz.axes.model.mesh import Mesh
from shardviz.axes.model.subaxes import Axes, axes_text, coexist, overlap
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
    # DTensor cuts a dim once per axis, which moves the borders of uneven tiles.
    _nested: bool = False
    # How the user wrote it: "shardy", "jax", "tuple" or "dtensor".
    _notation: str = field(default="shardy", compare=False)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def to_tuple(self) -> tuple[Any, ...]:
        """For each dim None, an axis name, or a tuple of names."""
        from shardviz.axes.tuple_forms import to_tuple

        return to_tuple(self)

    def to_partition_spec(self) -> Any:
        """A `jax.sharding.PartitionSpec`."""
        from shardviz.axes.jax_forms import to_partition_spec

        return to_partition_spec(self)

    def to_named_sharding(self, devices: Any = None) -> Any:
        """A `jax.sharding.NamedSharding` over `devices`, by default JAX's own."""
        from shardviz.axes.jax_forms import to_named_sharding

        return to_named_sharding(self, devices)

    def to_placements(self, shape: Any = None) -> tuple[Any, ...]:
        """DTensor placements. Given `shape`, refuses if DTensor would cut it at other places."""
        from shardviz.axes.dtensor_forms import to_placements

        return to_placements(self, shape)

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
    """Every piece that cuts a dim."""
    return tuple(axis for axes in sharding.dims for axis in axes)


def laid_out(mesh: Mesh, dims: tuple[Axes, ...], unreduced: Axes, nested: bool) -> Sharding:
    """A sharding with nothing in it but what places data."""
    return Sharding(mesh, dims, unreduced, _nested=nested and any(len(axes) > 1 for axes in dims))


def checked(sharding: Sharding) -> Sharding:
    """The sharding, if it keeps its invariants."""
    check_limit("The number of dims", sharding.ndim, MAX_NDIM)
    places = [(f"dim {dim}", axes) for dim, axes in enumerate(sharding.dims)]
    places += [("replicated", sharding.replicated), ("unreduced", sharding.unreduced)]
    uses = [(place, axis) for place, axes in places for axis in axes]
    check_limit("The number of axes in a sharding", len(uses), MAX_PIECES)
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
