"""Rules for ops that multiply and add: einsum and its special cases, and convolution."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shardviz.axes.model.limits import shown
from shardviz.axes.model.rule import PASS_THROUGH, PERMUTATION, REDUCTION, Rule, Shape
from shardviz.axes.model.shapes import as_shape
from shardviz.axes.ops.builder import Builder, Place, as_widths, one_a_dim
from shardviz.checks import whole
from shardviz.errors import InputError

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_Label = str | int  # A letter, or the place of a dim under "...", counted from the end.


def einsum(equation: str, *shapes: Any) -> Rule:
    """The rule of an einsum, given the operands or their shapes.

    >>> sv.axes.einsum("bsd,df->bsf", (8, 128, 64), (64, 256))
    ([i, j, l], [l, k])->([i, j, k]) {i=8, j=128, k=256, l=64} reduction={l}

    Factors are named as Shardy names them: the result's dims in order, then the summed ones.
    """
    return _product("einsum", equation, shapes)


def matmul(left: Any, right: Any) -> Rule:
    """The rule of `left @ right`, whose leading dims broadcast.

    >>> sv.axes.matmul((8, 32), (32,))
    ([i, j], [j])->([i]) {i=8, j=32} reduction={j}
    """
    shapes = as_shape(left), as_shape(right)
    if not all(shapes):
        raise InputError("A matmul takes no scalars. Use elementwise for that.")
    rows, columns = ("i" if len(shapes[0]) > 1 else ""), ("j" if len(shapes[1]) > 1 else "")
    if shapes[0][-1] != (inner := shapes[1][-1 - len(columns)]):
        raise InputError(
            f"{shapes[0]} @ {shapes[1]} cannot be multiplied: the inner lengths are "
            f"{shapes[0][-1]} and {inner}. Transpose one of them."
        )
    return _product("matmul", f"...{rows}k,...k{columns}->...{rows}{columns}", shapes)


def elementwise(*shapes: Any) -> Rule:
    """The rule of an elementwise op. A dim of length 1 that broadcasts is a factor of its own.

    >>> sv.axes.elementwise((8, 16), (16,))
    ([i, j], [j])->([i, j]) {i=8, j=16}
    """
    if not shapes:
        raise InputError("An elementwise op needs the shape of at least one operand.")
    return _product("elementwise", ",".join(["..."] * len(shapes)) + "->...", shapes)


def _product(op: str, equation: str, values: Sequence[Any]) -> Rule:
    shapes = [as_shape(value) for value in values]
    operands, result = _labels(equation, shapes)
    places: dict[_Label, list[Place]] = {label: [] for label in result}
    for tensor, labels in enumerate(operands):
        for dim, label in enumerate(labels):
            places.setdefault(label, []).append((tensor, dim))
    sizes = {label: _size(label, found, shapes) for label, found in places.items()}
    builder = Builder(op, shapes, [tuple(sizes[label] for label in result)])
    for position, (label, found) in enumerate(places.items()):
        full = [(tensor, dim) for tensor, dim in found if shapes[tensor][dim] == sizes[label]]
        if label in result:
            builder.add(sizes[label], [*full, (len(shapes), position)], PASS_THROUGH)
        else:
            builder.add(sizes[label], full, REDUCTION)
    return builder.rule()


def _labels(equation: str, shapes: list[Shape]) -> tuple[list[list[_Label]], list[_Label]]:
    """A label for each dim of each operand, and of the result."""
    text = equation.replace(" ", "") if isinstance(equation, str) else "?"
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise InputError(f"{shown(equation)} is not an einsum equation such as 'bsd,df->bsf'.")
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise InputError(f"{equation!r} takes {len(terms)} shapes, but got {len(shapes)}.")
    operands = [_expanded(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    uses = Counter(label for labels in operands for label in labels)
    if not arrow:
        once = (label for label, count in uses.items() if count == 1 and isinstance(label, str))
        right = "..." + "".join(sorted(once))
    spread = sum(isinstance(label, int) for label in uses) if "..." in right else 0
    result = _expanded(right, len(right.replace("...", "")) + spread)
    for label in result:
        if label not in uses:
            raise InputError(f"The result of {equation!r} has {label!r}, which no operand has.")
    return operands, result


def _expanded(term: str, ndim: int) -> list[_Label]:
    head, dots, tail = term.partition("...")
    spread = ndim - len(head + tail)
    if spread < 0 or (spread and not dots):
        raise InputError(f"{term!r} does not fit a tensor of {ndim} dims. Give each a letter.")
    if len(set(head + tail)) < len(head + tail):
        raise InputError(
            f"{term!r} has a letter twice, and a diagonal has no rule. Take the diagonal first."
        )
    return [*head, *range(-spread, 0), *tail]


def _size(label: _Label, places: list[Place], shapes: list[Shape]) -> int:
    lengths = {shapes[tensor][dim] for tensor, dim in places} - {1}
    if len(lengths) > 1:
        where = repr(label) if isinstance(label, str) else "one dim"
        raise InputError(
            f"The shapes {', '.join(map(str, shapes))} give {where} the lengths "
            f"{sorted(lengths)}. They must be equal, or 1."
        )
    return lengths.pop() if lengths else 1


def convolution(
    image: Any,
    kernel: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Rule:
    """The rule of a convolution of [batch, in, *space] with [out, in / groups, *window].

    >>> sv.axes.convolution((8, 3, 32), (16, 3, 4), stride=4)
    ([i, l, jk], [m, l, k])->([i, m, j]) {i=8, j=8, k=4, l=3, m=16} reduction={k, l} permutation={j}

    `stride`, `dilation` and `padding` are one number or one for each dim of space; an entry of
    `padding` may be a (before, after) pair.
    """
    image, kernel = as_shape(image), as_shape(kernel)
    groups = whole("groups", groups, 1, None)
    _check_channels(image, kernel, groups)
    windows = _window_counts(image[2:], kernel[2:], stride, padding, dilation)
    builder = Builder("convolution", [image, kernel], [(image[0], kernel[0], *windows)])
    builder.add(image[0], [(0, 0), (2, 0)])
    for dim, count in enumerate(windows, 2):
        # The image's dim is the larger of windows and window, times what fits of the other.
        across, within = (count, 2, PERMUTATION), (kernel[dim], 1, REDUCTION)
        major, minor = (across, within) if count >= kernel[dim] else (within, across)
        room = image[dim]
        for length, other, kind in (major, minor):
            if (size := min(length, room)) > 1:
                builder.add(size, [(0, dim), (other, dim)], kind)
                room //= size
    if groups > 1:
        builder.add(groups, [(0, 1), (1, 0), (2, 1)])
    builder.add(kernel[1], [(0, 1), (1, 1)], REDUCTION)
    if kernel[0] > groups:
        builder.add(kernel[0] // groups, [(1, 0), (2, 1)])
    return builder.rule()


def _check_channels(image: Shape, kernel: Shape, groups: int) -> None:
    if len(image) != len(kernel) or len(image) < 2 or 0 in image + kernel:
        raise InputError(
            f"A convolution takes [batch, in, *space] and [out, in / groups, *window] with equally "
            f"many dims, none of them empty, not {image} and {kernel}."
        )
    if image[1] != kernel[1] * groups or kernel[0] % groups:
        raise InputError(
            f"With groups={groups}, the image's {image[1]} channels must be {groups} × the "
            f"kernel's {kernel[1]}, and {groups} must divide its {kernel[0]} outputs."
        )


def _window_counts(space: Shape, window: Shape, stride: Any, padding: Any, dilation: Any) -> Shape:
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    columns = [one_a_dim(value, len(space), name) for name, value in options.items()]
    counts = []
    for length, width, step, widths, spacing in zip(space, window, *columns, strict=True):
        span = (width - 1) * whole("dilation", spacing, 1, None) + 1
        padded = length + sum(as_widths(widths))
        if span > padded:
            raise InputError(f"A window spans {span}, but its dim is {padded} long. Pad it.")
        counts.append((padded - span) // whole("stride", step, 1, None) + 1)
    return tuple(counts)
