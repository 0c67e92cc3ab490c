"""JAX's meshes and shardings, in and out. JAX is imported only to make one."""

import importlib
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from shardviz.axes.model.mesh import Mesh
from shardviz.axes.model.sharding import Sharding
from shardviz.axes.model.subaxes import axes_text
from shardviz.axes.tuple_forms import check_whole_axes, entries_of, from_entries
from shardviz.errors import InputError


def is_jax(value: object, *kinds: str) -> bool:
    """Whether the value is of one of these classes of `jax.sharding`."""
    module = sys.modules.get("jax.sharding")
    return module is not None and isinstance(value, tuple(getattr(module, kind) for kind in kinds))


def from_jax_mesh(mesh: Any) -> Mesh:
    ids = mesh.device_ids.ravel().tolist() if is_jax(mesh, "Mesh") and mesh.shape else None
    return Mesh(dict(mesh.shape), device_ids=ids)


def from_jax_sharding(value: Any, mesh: Mesh | None, ndim: int | None) -> Sharding:
    if is_jax(value, "NamedSharding"):
        return from_jax_sharding(value.spec, from_jax_mesh(value.mesh), ndim)
    if is_jax(value, "SingleDeviceSharding"):
        (device,) = value.device_set
        return from_entries((), Mesh({}, device_ids=[device.id]), ndim, "jax")
    if not is_jax(value, "PartitionSpec"):
        raise InputError(
            f"A {type(value).__name__} has no named mesh axes. Use a NamedSharding instead."
        )
    parts = value.partitions if hasattr(value, "partitions") else tuple(value)
    open_dims = frozenset(dim for dim, entry in enumerate(parts) if entry is value.UNCONSTRAINED)
    entries = [None if dim in open_dims else entry for dim, entry in enumerate(parts)]
    sharding = from_entries(entries, mesh, ndim, "jax", getattr(value, "unreduced", ()))
    return replace(sharding, open_dims=open_dims)


def check_jax_can_express(sharding: Sharding) -> None:
    check_whole_axes(sharding, "A PartitionSpec")
    for dim in sorted(sharding.open_dims):
        if sharding.dims[dim]:
            raise InputError(
                f"In a PartitionSpec a dim is either fixed or unconstrained, but dim {dim} has "
                f"{axes_text(sharding.dims[dim])} and is open too. Remove the ? or the axes."
            )


def partition_spec_text(sharding: Sharding) -> str:
    check_jax_can_express(sharding)
    parts = [
        "P.UNCONSTRAINED" if dim in sharding.open_dims else repr(entry)
        for dim, entry in enumerate(entries_of(sharding))
    ]
    if sharding.unreduced:
        parts.append("unreduced={" + ", ".join(repr(a.name) for a in sharding.unreduced) + "}")
    return f"P({', '.join(parts)})"


def to_partition_spec(sharding: Sharding) -> Any:
    check_jax_can_express(sharding)
    spec = _jax().sharding.PartitionSpec
    entries = [
        spec.UNCONSTRAINED if dim in sharding.open_dims else entry
        for dim, entry in enumerate(entries_of(sharding))
    ]
    return spec(*entries, unreduced=frozenset(axis.name for axis in sharding.unreduced))


def to_jax_mesh(mesh: Mesh, devices: Any, explicit: bool = False) -> Any:
    jax = _jax()
    found = list(jax.devices() if devices is None else devices)
    ids = mesh.device_ids or range(mesh.size)
    if max(ids) >= len(found):
        raise InputError(
            f"The mesh needs {max(ids) + 1} devices, but there are {len(found)}. For that many on "
            f"a CPU, start with jax.config.update('jax_num_cpu_devices', {max(ids) + 1})."
        )
    grid = np.array([found[index] for index in ids]).reshape(tuple(mesh.shape.values()))
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    return jax.sharding.Mesh(grid, tuple(mesh.shape), axis_types=(kind,) * grid.ndim)


def to_named_sharding(sharding: Sharding, devices: Any) -> Any:
    spec = to_partition_spec(sharding)
    # JAX leaves only explicit axes unreduced.
    mesh = to_jax_mesh(sharding.mesh, devices, explicit=bool(sharding.unreduced))
    return _jax().sharding.NamedSharding(mesh, spec)


def _jax() -> Any:
    try:
        return importlib.import_module("jax")
    except ImportError:
        raise InputError("This needs JAX. Install it with: pip install 'shardviz[jax]'") from None
