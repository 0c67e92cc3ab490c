"""A snapshot's tensors, in the terms of `axes`."""

import math
import re
from dataclasses import replace
from functools import cache

from shardviz.axes.model.mesh import Mesh, in_mesh_order
from shardviz.axes.model.move import Move
from shardviz.axes.model.shapes import ITEM_SIZES, check_size
from shardviz.axes.model.sharding import Sharding, tiling_axes
from shardviz.axes.model.subaxes import Axes, ways, without
from shardviz.axes.notation.forms import as_sharding
from shardviz.errors import InputError
from shardviz.programs.shardy.snapshot import Snapshot, Tensor

_FAMILIES = {"f": "float", "bf": "bfloat", "i": "int", "si": "int", "ui": "uint", "tf": "tf"}
_NAMED = {
    "": ("token", 0),
    "i1": ("bool", 8),
    "index": ("int64", 64),
    "complex<f32>": ("complex64", 64),
    "complex<f64>": ("complex128", 128),
}


@cache
def element_type(element: str) -> tuple[str, int]:
    """NumPy's name for an MLIR element type, and its bits.

    >>> element_type("bf16"), element_type("f8E4M3FN"), element_type("i4")
    (('bfloat16', 16), ('float8_e4m3fn', 8), ('int4', 4))
    """
    if element in _NAMED:
        return _NAMED[element]
    match = re.fullmatch(r"(?:!quant\.\w+<)?(bf|tf|f|si|ui|i)(\d+)(E\w+)?(?:[:<].*)?", element)
    if not match:
        raise InputError(f"The size of the element type {element[:100]} is not known. Use another.")
    variant = f"_{match[3].lower()}" if match[3] else ""
    return f"{_FAMILIES[match[1]]}{match[2]}{variant}", int(match[2])


def plan_dtype(tensor: Tensor) -> str:
    """The tensor's dtype or, where `axes` does not know it, the next one up in size."""
    name, bits = element_type(tensor.element)
    width = next((width for width in (8, 16, 32) if bits <= width), 64)
    return name if name in ITEM_SIZES else f"uint{width}"


def in_bytes(tensor: Tensor, elements: int) -> int:
    return -(-elements * element_type(tensor.element)[1] // 8)


def whole_bytes(tensor: Tensor) -> int:
    return in_bytes(tensor, math.prod(tensor.shape))


class Tensors:
    """Reads layouts on their meshes. `mesh` is the first of the largest ones."""

    def __init__(self, snapshot: Snapshot, fallback: Mesh | None) -> None:
        # A mesh with no axes stands for one device, or for "not said".
        self._meshes = {
            name: Mesh(axes, device_ids=ids or None)
            for name, (axes, ids) in snapshot.meshes.items()
            if axes
        }
        mesh = max(self._meshes.values(), key=lambda one: one.size, default=fallback)
        if mesh is None:
            raise InputError(
                "The program has no mesh, so nothing in it is sharded. In JAX, give its arguments "
                "NamedShardings, or pass mesh=. A module needs an `sdy.mesh`: one with "
                "`mhlo.sharding` attributes was lowered for GSPMD, so lower it again with Shardy."
            )
        self.mesh = mesh
        self.sharding, self.text = cache(self._sharding), cache(self._text)
        self.tile_bytes, self.moved_bytes = cache(self._tile_bytes), cache(self._moved_bytes)

    def tile(self, tensor: Tensor) -> Tensor:
        """What a rank holds, with the padding that XLA gives a dim that does not divide."""
        cuts = zip(tensor.shape, self.sharding(tensor).dims, strict=True)
        return Tensor(tuple(-(-length // ways(axes)) for length, axes in cuts), tensor.element)

    def is_split(self, tensor: Tensor) -> bool:
        sharding = self.sharding(tensor)
        return ways(tiling_axes(sharding) + sharding.unreduced) > 1

    def lie_alike(self, one: Tensor, other: Tensor) -> bool:
        return one.layout == other.layout or self.sharding(one) == self.sharding(other)

    def axes(self, text: str, like: Tensor) -> Axes:
        """The axes in a text such as `{"x", "y"}`, on a tensor's mesh."""
        return as_sharding(f"[{text}]", mesh=self.sharding(like).mesh).dims[0]

    def summing(self, tensor: Tensor, axes: Axes) -> Sharding:
        """The tensor's sharding with sums pending on `axes`, which Shardy leaves unsaid."""
        sharding = self.sharding(tensor)
        pending = sharding.unreduced + without(axes, sharding.unreduced)
        return replace(sharding, unreduced=in_mesh_order(sharding.mesh, pending))

    def _sharding(self, tensor: Tensor) -> Sharding:
        check_size(tensor.shape)
        if tensor.layout is None or tensor.layout.mesh not in self._meshes:
            return Sharding(self.mesh, ((),) * len(tensor.shape))
        read = as_sharding(tensor.layout.text, mesh=self._meshes[tensor.layout.mesh])
        return Sharding(read.mesh, read.dims, read.unreduced)

    def _text(self, tensor: Tensor) -> str:
        return str(self.sharding(tensor))

    def _tile_bytes(self, tensor: Tensor) -> int:
        return whole_bytes(self.tile(tensor))

    def _moved_bytes(self, source: Tensor, target: Tensor, reduced: Axes = ()) -> int:
        move = Move(source.shape, self.summing(source, reduced), self.sharding(target), "uint8")
        return in_bytes(source, move.moved_bytes)
