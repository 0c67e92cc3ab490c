"""Rules for ops that move, pick or add up the elements of their operands."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardviz.axes.model.limits import shown
from shardviz.axes.model.releases import NEW_RULES, Release
from shardviz.axes.model.rule import (
    NEED_REPLICATION,
    PASS_THROUGH,
    PERMUTATION,
    REDUCTION,
    Rule,
    Shape,
)
from shardviz.axes.model.shapes import as_shape
from shardviz.axes.ops.builder import Builder, as_dim, as_dims, as_widths, one_a_dim
from shardviz.checks import whole
from shardviz.errors import InputError


def transpose(shape: Any, *, dims: Sequence[int] | None = None) -> Rule:
    """The rule of a transpose whose result has these dims of the operand; by default, reversed.

    >>> sv.axes.transpose((4, 8, 32), dims=(2, 0, 1))
    ([j, k, i])->([i, j, k]) {i=32, j=4, k=8}
    """
    shape = as_shape(shape)
    order = as_dims(range(len(shape))[::-1] if dims is None else dims, shape)
    if len(order) != len(shape):
        raise InputError(f"dims={shown(dims)} must list each of the {len(shape)} dims of {shape}.")
    builder = Builder("transpose", [shape], [tuple(shape[dim] for dim in order)])
    for position, dim in enumerate(order):
        builder.add(shape[dim], [(0, dim), (1, position)])
    return builder.rule()


def reduce(shape: Any, *, dims: int | Sequence[int] | None = None) -> Rule:
    """The rule of a sum over some dims, by default all. The scalar operand is the initial value.

    >>> sv.axes.reduce((8, 32), dims=1)
    ([i, j], [])->([i]) {i=8, j=32} reduction={j}
    """
    shape = as_shape(shape)
    summed = as_dims(range(len(shape)) if dims is None else dims, shape)
    kept = [dim for dim in range(len(shape)) if dim not in summed]
    builder = Builder("reduce", [shape, ()], [tuple(shape[dim] for dim in kept)])
    for dim, length in enumerate(shape):
        if dim in summed:
            builder.add(length, [(0, dim)], REDUCTION)
        else:
            builder.add(length, [(0, dim), (2, kept.index(dim))])
    return builder.rule()


def reshape(shape: Any, new_shape: Any) -> Rule:
    """The rule of a reshape, such as the split of a dim into heads. One new length may be -1.

    >>> sv.axes.reshape((8, 1920), (8, 30, -1))
    ([i, jk])->([i, j, k]) {i=8, j=30, k=64}
    """
    old = as_shape(shape)
    new = _completed(new_shape, math.prod(old))
    if math.prod(old) != math.prod(new) or 0 in old:
        raise InputError(
            f"{old} has {math.prod(old):,} elements and {new} has {math.prod(new):,}. "
            "A reshape needs equally many, and at least one."
        )
    return _reshape(old, new, has_kinds=False)


def in_release(rule: Rule, shapes: tuple[Shape, ...], jaxlib: Release) -> Rule:
    """The rule that this release gives the op: another one, if it is Shardy's for a reshape."""
    if rule._op != "reshape" or len(shapes) != 2 or 0 in shapes[0]:
        return rule
    if math.prod(shapes[0]) != math.prod(shapes[1]):
        return rule
    is_new = jaxlib >= NEW_RULES
    is_stale = rule == _reshape(*shapes, has_kinds=not is_new)
    return _reshape(*shapes, has_kinds=is_new) if is_stale else rule


def _reshape(old: Shape, new: Shape, *, has_kinds: bool) -> Rule:
    """With kinds, dims that start together but have no common divisor are one permutation factor,
    and a factor that only one side has must be whole."""
    builder = Builder("reshape", [old], [new])
    sides = _ReshapeSide(0, old), _ReshapeSide(1, new)
    while any(side.left for side in sides):
        factors = _next_factors(*sides)
        if has_kinds and len(factors) == 2:
            builder.add(factors[0][0], [side.take(size) for size, (side,) in factors], PERMUTATION)
            continue
        for size, takers in factors:
            kind = NEED_REPLICATION if has_kinds and len(takers) == 1 else PASS_THROUGH
            builder.add(size, [side.take(size) for side in takers], kind)
    return builder.rule()


class _ReshapeSide:
    """One side of a reshape, used up from its major end."""

    def __init__(self, tensor: int, shape: Shape) -> None:
        self._tensor, self._ndim = tensor, len(shape)
        self.left = list(shape)
        self.taken = 1

    def take(self, size: int) -> tuple[int, int]:
        place = self._tensor, self._ndim - len(self.left)
        self.taken *= size
        self.left[0] //= size
        if self.left[0] == 1:
            del self.left[0]
        return place


def _next_factors(old: _ReshapeSide, new: _ReshapeSide) -> list[tuple[int, list[_ReshapeSide]]]:
    """The sides share a factor only where both have used up equally much."""
    for side in (old, new):
        if side.left[:1] == [1]:
            return [(1, [side])]
    if old.taken == new.taken:
        shared = math.gcd(old.left[0], new.left[0])
        return [(shared, [old, new])] if shared > 1 else [(s.left[0], [s]) for s in (old, new)]
    behind, ahead = sorted((old, new), key=lambda side: side.taken)
    gap, apart = divmod(ahead.taken, behind.taken)
    if not apart and behind.left[0] % gap == 0:
        return [(gap, [behind])]
    # What the two have in common is saved for last, in case they meet before it.
    step = behind.left[0] // math.gcd(behind.left[0], *ahead.left[:1] or [1])
    return [(step if step > 1 else behind.left[0], [behind])]


def _completed(shape: Any, elements: int) -> Shape:
    if not isinstance(shape, list | tuple):
        return as_shape(shape)
    lengths = [whole("The length of a dim", length, None, None) for length in shape]
    if lengths.count(-1) == 1 and (known := -math.prod(lengths)) > 0:
        lengths[lengths.index(-1)] = elements // known
    return as_shape(lengths)


def concatenate(*shapes: Any, dim: int = 0) -> Rule:
    """The rule of joining tensors along a dim.

    >>> sv.axes.concatenate((4, 64), (8, 64))
    ([i, j], [i, j])->([i, j]) {i=12, j=64} need_replication={i}
    """
    parts, dim = _alike(shapes, dim, "A concatenation")
    joined = _with(parts[0], dim, sum(part[dim] for part in parts))
    return _dim_by_dim(Builder("concatenate", parts, [joined]), joined, [dim], NEED_REPLICATION)


def sort(*shapes: Any, dim: int = -1) -> Rule:
    """The rule of sorting a tensor along a dim, and any others in the same order.

    >>> sv.axes.sort((4, 64))
    ([i, j])->([i, j]) {i=4, j=64} need_replication={j}
    """
    parts, dim = _alike(shapes, dim, "A sort")
    if len(set(parts)) > 1:
        raise InputError(f"Tensors that are sorted together need one shape, not {parts}.")
    builder = Builder("sort", parts, parts)
    # With no other dim to take them, Shardy keeps axes from spreading along the sorted one.
    alone = all(length == 1 for length in _with(parts[0], dim, 1))
    return _dim_by_dim(builder, parts[0], [dim], NEED_REPLICATION, blocked=[dim] * alone)


def slice(shape: Any, index: Any) -> Rule:
    """The rule of `tensor[index]`, where `index` is a slice, or a tuple of them.

    >>> import numpy as np
    >>> sv.axes.slice((4, 64), np.s_[:, :32])
    ([i, j])->([i, j]) {i=4, j=64} permutation={j}
    """
    shape = as_shape(shape)
    spans = index if isinstance(index, tuple) else (index,)
    if (dots := next((at for at, span in enumerate(spans) if span is ...), None)) is not None:
        spans = (*spans[:dots], *[np.s_[:]] * (len(shape) - len(spans) + 1), *spans[dots + 1 :])
    try:
        if len(spans) > len(shape) or any((span.step or 1) < 0 for span in spans):
            raise ValueError
        lengths = [len(range(n)[span]) for n, span in zip(shape, spans, strict=False)]
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"The index of a slice has up to {len(shape)} slices with positive steps, such as "
            f"numpy.s_[:, 2:6], not {shown(index)}."
        ) from None
    return _resized("slice", [shape], (*lengths, *shape[len(spans) :]))


def pad(shape: Any, padding: Any) -> Rule:
    """The rule of padding each dim by a width or by (before, after). The scalar is the value.

    >>> sv.axes.pad((4, 64), [0, (1, 2)])
    ([i, j], [])->([i, j]) {i=4, j=64} permutation={j}
    """
    shape = as_shape(shape)
    widths = map(as_widths, one_a_dim(padding, len(shape), "padding"))
    lengths = (length + sum(pair) for length, pair in zip(shape, widths, strict=True))
    return _resized("pad", [shape, ()], as_shape(lengths))


def reverse(shape: Any, *, dims: int | Sequence[int] | None = None) -> Rule:
    """The rule of reversing some dims, by default all.

    >>> sv.axes.reverse((4, 64), dims=1)
    ([i, j])->([i, j]) {i=4, j=64} permutation={j}
    """
    shape = as_shape(shape)
    flipped = as_dims(range(len(shape)) if dims is None else dims, shape)
    return _dim_by_dim(Builder("reverse", [shape], [shape]), shape, flipped, PERMUTATION)


def gather(shape: Any, indices: Any, *, dim: int = 0) -> Rule:
    """The rule of `numpy.take(tensor, indices, axis=dim)`, as in an embedding look-up.

    >>> sv.axes.gather((1000, 64), (8, 128))
    ([l, k], [i, j])->([i, j, k]) {i=8, j=128, k=64, l=1000} reduction={l}
    """
    table, indices = as_shape(shape), as_shape(indices)
    dim = as_dim(dim, table)
    origins = [(0, other) for other in range(len(table))]
    origins[dim : dim + 1] = [(1, other) for other in range(len(indices))]
    result = (*table[:dim], *indices, *table[dim + 1 :])
    builder = Builder("gather", [table, indices], [result])
    for position, origin in enumerate(origins):
        builder.add(result[position], [origin, (2, position)])
    builder.add(table[dim], [(0, dim)], REDUCTION if table[dim] > 1 else NEED_REPLICATION)
    return builder.rule()


def _alike(values: Sequence[Any], dim: Any, op: str) -> tuple[list[Shape], int]:
    """Shapes that differ in one dim at most."""
    if not values:
        raise InputError(f"{op} needs the shape of at least one operand.")
    shapes = [as_shape(value) for value in values]
    dim = as_dim(dim, shapes[0])
    for shape in shapes:
        if len(shape) != len(shapes[0]) or _with(shape, dim, 0) != _with(shapes[0], dim, 0):
            raise InputError(f"{op} along dim {dim} cannot take both {shapes[0]} and {shape}.")
    return shapes, dim


def _with(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _resized(op: str, operands: list[Shape], result: Shape) -> Rule:
    changed = [dim for dim, length in enumerate(result) if length != operands[0][dim]]
    return _dim_by_dim(Builder(op, operands, [result]), operands[0], changed, PERMUTATION)


def _dim_by_dim(
    builder: Builder, sizes: Shape, special: list[int], kind: str, blocked: Iterable[int] = ()
) -> Rule:
    for dim, size in enumerate(sizes):
        builder.add_to_all(dim, size, kind if dim in special else PASS_THROUGH)
    return builder.rule(blocked)
