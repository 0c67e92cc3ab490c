"""Shapes and dtypes, from whichever library they come."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardviz.axes.model.limits import MAX_ELEMENTS, MAX_NDIM, at_most, check_limit, shown
from shardviz.axes.model.rule import (
    PASS_THROUGH,
    PLAIN_OPS,
    REDUCTION,
    Rule,
    Shape,
    dims_text,
    product_shapes,
    tensor_names,
)
from shardviz.checks import whole
from shardviz.errors import InputError, unknown

_BY_SIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu",
    2: "int16 uint16 float16 bfloat16",
    4: "int32 uint32 float32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_SIZES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
_SHORT = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}


def as_dtype(value: Any) -> str:
    """The name of a dtype given by name (MLIR's too) or as numpy's, torch's or JAX's."""
    if isinstance(value, str) and value in ITEM_SIZES:
        return value
    text = shown(value) if isinstance(value, list | tuple | dict) else str(value)
    name = getattr(value, "__name__", None) or text.removeprefix("torch.")
    name = re.sub(r"^(f|bf|i|ui)(?=\d+$)", lambda short: _SHORT[short[0]], name)
    name = "bool" if name == "int1" else name
    if name not in ITEM_SIZES:
        raise unknown("dtype", name, ITEM_SIZES)
    return name


def as_shape(value: Any) -> Shape:
    """A shape, from a sequence of lengths or from anything that has `.shape`."""
    lengths = getattr(value, "shape", value)
    if isinstance(lengths, str | bytes) or not np.iterable(lengths):
        raise InputError(f"A shape is a sequence of lengths, such as (8, 16), not {shown(value)}.")
    lengths = at_most(lengths, "The number of dims", MAX_NDIM)
    shape = tuple(whole("The length of a dim", length, 0, None) for length in lengths)
    check_size(shape)
    return shape


def check_size(shape: Shape) -> None:
    check_limit("The number of dims", len(shape), MAX_NDIM)
    check_limit("The number of elements", math.prod(filter(None, shape)), MAX_ELEMENTS)


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "scalar"


def check_fits_rule(rule: Rule, shapes: Sequence[Shape]) -> None:
    """A dim may differ from its factor only where the op changes its length, as a slice does."""
    tensors = zip(tensor_names(rule), rule._tensors, product_shapes(rule), shapes, strict=True)
    for name, dims, products, shape in tensors:
        if len(shape) != len(dims):
            raise InputError(
                f"The rule gives {name} the dims {dims_text(rule, dims)}, but its shape is "
                f"{shape}. Give each dim one length."
            )
        for dim, (factors, product, length) in enumerate(zip(dims, products, shape, strict=True)):
            if length != product and not _may_differ(rule, factors):
                sizes = " × ".join(str(rule.sizes[factor]) for factor in factors)
                raise InputError(
                    f"Dim {dim} of {name} has length {length}, but the rule makes it "
                    f"{sizes}. Change the shape or the factors' sizes."
                )


def _may_differ(rule: Rule, factors: Sequence[int]) -> bool:
    """Shardy's rules for windows, slices and scatters are loose, so only plain ones are held."""
    if len(factors) > 1:
        return any(rule.kinds[factor] != PASS_THROUGH for factor in factors)
    plain = rule._op in PLAIN_OPS and {*rule.kinds} <= {PASS_THROUGH, REDUCTION}
    return not plain or bool(rule.blocked) or 1 in rule.sizes
