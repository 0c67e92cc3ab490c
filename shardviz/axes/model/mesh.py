"""A mesh: named axes, and the order in which ranks fill them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardviz.axes.model import export
from shardviz.axes.model.limits import (
    MAX_DEVICE_ID,
    MAX_MESH_AXES,
    MAX_RANKS,
    at_most,
    check_limit,
    shown,
)
from shardviz.axes.model.subaxes import Axes, AxisRef, merged, quoted
from shardviz.checks import whole
from shardviz.errors import InputError, unknown


class Mesh:
    """Named axes with sizes, major first.

    >>> print(sv.axes.Mesh({"x": 2, "y": 2}, device_ids=[0, 2, 1, 3]))
    <["x"=2, "y"=2], device_ids=[0, 2, 1, 3]>

    Devices fill the mesh in row-major order, or in the order of `device_ids`, which are distinct.
    Rank r is the device with the r-th smallest id. `shape` has the sizes; `size` counts ranks.
    """

    def __init__(
        self, shape: Mapping[str, int], *, device_ids: Iterable[int] | None = None
    ) -> None:
        if not isinstance(shape, Mapping):
            raise InputError(f'A mesh maps names to sizes, as in {{"x": 4}}; got {shown(shape)}.')
        check_limit("The number of mesh axes", len(shape), MAX_MESH_AXES)
        self._axes = {name: _whole_axis(name, size) for name, size in shape.items()}
        self.size = math.prod(axis.size for axis in self._axes.values())
        check_limit("The number of ranks in the mesh", self.size, MAX_RANKS)
        self.device_ids = None if device_ids is None else _device_order(device_ids, self.size)
        self._key = (tuple(self._axes.values()), self.device_ids)
        self._hash = hash(self._key)

    @property
    def shape(self) -> dict[str, int]:
        return {name: axis.size for name, axis in self._axes.items()}

    def to_jax(self, devices: Any = None) -> Any:
        """A `jax.sharding.Mesh` over `devices`, by default JAX's own."""
        return export.jax_mesh(self.shape, devices_in_order(self), devices)

    def to_device_mesh(self, device_type: str = "cpu") -> Any:
        """A torch `DeviceMesh`. Call it on every rank of a process group."""
        return export.device_mesh(self.shape, devices_in_order(self), device_type)

    @cached_property
    def _positions(self) -> np.ndarray:
        """Each rank's row-major position."""
        return np.arange(self.size) if self.device_ids is None else np.argsort(self.device_ids)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash of a string differs between processes, so it must not travel.
        return _rebuilt, (self.shape, self.device_ids)

    def __str__(self) -> str:
        axes = ", ".join(f"{quoted(name)}={size}" for name, size in self.shape.items())
        order = "" if self.device_ids is None else f", device_ids={list(self.device_ids)}"
        return f"<[{axes}]{order}>"

    def __repr__(self) -> str:
        return f"Mesh({self})"


def _rebuilt(shape: dict[str, int], device_ids: tuple[int, ...] | None) -> Mesh:
    return Mesh(shape, device_ids=device_ids)


def _whole_axis(name: object, size: object) -> AxisRef:
    if not isinstance(name, str) or not name:
        raise InputError(f"A mesh axis is named by a non-empty string, not by {shown(name)}.")
    length = whole(f"The size of mesh axis {quoted(name)}", size, 1, None)
    return AxisRef(name, 1, length, length)


def _device_order(device_ids: Iterable[int], size: int) -> tuple[int, ...] | None:
    if not np.iterable(device_ids):
        raise InputError(f"device_ids is a list of {size} ids, not {shown(device_ids)}.")
    ids = tuple(
        whole("A device id", device, 0, None)
        for device in at_most(device_ids, "The number of device ids", MAX_RANKS)
    )
    if len(ids) != size or len(set(ids)) != size:
        raise InputError(
            f"The mesh has {size} places, but device_ids lists {len(ids)} ids, "
            f"{len(set(ids))} of them distinct. List each device once."
        )
    check_limit("The largest device id", max(ids), MAX_DEVICE_ID)
    return None if ids == tuple(range(size)) else ids


def all_axes(mesh: Mesh) -> Axes:
    return tuple(mesh._axes.values())


def axis_of(mesh: Mesh, name: object, part: tuple[int, int] | None = None) -> AxisRef:
    """The named axis, or its sub-axis `part` = (pre-size, size)."""
    if not isinstance(name, str):
        raise InputError(f"A mesh axis is given by its name, not by {shown(name)}.")
    if name not in mesh._axes:
        raise unknown("mesh axis", name, mesh._axes)
    axis = mesh._axes[name]
    if part is None:
        return axis
    pre_size, size = part
    text = f"Sub-axis {quoted(name)}:({pre_size}){size}"
    if pre_size < 1 or size < 2:
        raise InputError(f"{text} needs a pre-size of at least 1 and a size of at least 2.")
    if axis.size % (pre_size * size):
        raise InputError(
            f"{text} does not fit: {pre_size} × {size} = {pre_size * size} must divide the "
            f"axis's size, {axis.size}."
        )
    return AxisRef(name, pre_size, size, axis.size)


def in_mesh_order(mesh: Mesh, axes: Iterable[AxisRef]) -> Axes:
    """The one way to write a set of axes."""
    names = list(mesh._axes)
    return merged(sorted(axes, key=lambda axis: (names.index(axis.name), axis.pre_size)))


def index_on(mesh: Mesh, axes: Iterable[AxisRef]) -> np.ndarray:
    """Each rank's index along a list of axes, read as the digits of one number."""
    strides, stride = {}, mesh.size
    for name, full in mesh._axes.items():
        strides[name] = stride
        stride //= full.size
    index = np.zeros(mesh.size, np.int64)
    for axis in axes:
        index = index * axis.size + mesh._positions // (strides[axis.name] // axis.end) % axis.size
    return index


def devices_in_order(mesh: Mesh) -> Sequence[int]:
    """The device ids as they fill the mesh."""
    return mesh.device_ids or range(mesh.size)


def devices_by_rank(mesh: Mesh) -> list[int]:
    return sorted(devices_in_order(mesh))
