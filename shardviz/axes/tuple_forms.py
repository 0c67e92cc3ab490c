"""Shardings as plain tuples such as ("x", None), which is also the shape of a PartitionSpec."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from shardviz.axes.model.mesh import Mesh, axis_of, in_mesh_order
from shardviz.axes.model.sharding import Sharding, checked, tiling_axes
from shardviz.axes.model.subaxes import Axes
from shardviz.errors import InputError


def needs_mesh(mesh: Mesh | None) -> Mesh:
    if mesh is None:
        raise InputError('The sharding does not carry its mesh. Pass one, as in mesh={"x": 4}.')
    return mesh


def from_entries(
    entries: Sequence[Any],
    mesh: Mesh | None,
    ndim: int | None,
    notation: str,
    unreduced: Iterable[str] = (),
) -> Sharding:
    """Dims that the entries leave out at the end are not sharded, as in JAX."""
    mesh = needs_mesh(mesh)
    dims = tuple(_axes(entry, mesh) for entry in entries) + ((),) * ((ndim or 0) - len(entries))
    partial = in_mesh_order(mesh, (axis_of(mesh, name) for name in unreduced))
    return checked(Sharding(mesh, dims, partial, _notation=notation))


def _axes(entry: Any, mesh: Mesh) -> Axes:
    if entry is None:
        return ()
    names = entry if isinstance(entry, tuple | list) else (entry,)
    return tuple(axis_of(mesh, name) for name in names)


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


def to_tuple(sharding: Sharding) -> tuple[Any, ...]:
    check_whole_axes(sharding, "A tuple")
    if sharding.unreduced or sharding.open_dims:
        raise InputError(
            f"A tuple cannot express the open dims or unreduced axes of {sharding}. "
            "Use to_partition_spec()."
        )
    return tuple(entries_of(sharding))
