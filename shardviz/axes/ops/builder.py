"""What the functions that make rules share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from shardviz.axes.model.limits import MAX_NDIM, at_most, shown
from shardviz.axes.model.rule import PASS_THROUGH, Rule, Shape, checked, factor_name
from shardviz.axes.model.shapes import check_size
from shardviz.checks import whole
from shardviz.errors import InputError

Place = tuple[int, int]  # (tensor, dim); operands come first


class Builder:
    """A rule, factor by factor. The order matters: Shardy breaks ties by it."""

    def __init__(self, op: str, operands: Sequence[Shape], results: Sequence[Shape]) -> None:
        self._op, self._operands = op, len(operands)
        self._shapes = (*operands, *results)
        for shape in results:
            check_size(shape)
        self._dims: list[list[list[int]]] = [[[] for _ in shape] for shape in self._shapes]
        self._sizes: list[int] = []
        self._kinds: list[str] = []

    def add(self, size: int, places: Iterable[Place], kind: str = PASS_THROUGH) -> None:
        """A factor, as the most minor so far in each place. Size 1 adds nothing to a dim."""
        for tensor, dim in places:
            factors = self._dims[tensor][dim]
            if size != 1 or not factors:
                factors.append(len(self._sizes))
        self._sizes.append(size)
        self._kinds.append(kind)

    def add_to_all(self, dim: int, size: int, kind: str = PASS_THROUGH) -> None:
        """A factor in this dim of every tensor that is not a scalar."""
        self.add(size, [(t, dim) for t, shape in enumerate(self._shapes) if shape], kind)

    def rule(self, blocked: Iterable[int] = ()) -> Rule:
        """Each dim that is still without a factor gets one of size 1."""
        for tensor, dims in enumerate(self._dims):
            for dim in [dim for dim, factors in enumerate(dims) if not factors]:
                self.add(1, [(tensor, dim)])
        tensors = tuple(tuple(map(tuple, dims)) for dims in self._dims)
        operands, results = tensors[: self._operands], tensors[self._operands :]
        names = tuple(map(factor_name, range(len(self._sizes))))
        sizes, kinds = tuple(self._sizes), tuple(self._kinds)
        rule = Rule(operands, results, names, sizes, kinds, frozenset(blocked))
        return checked(replace(rule, _shapes=self._shapes, _op=self._op))


def as_dim(value: Any, shape: Shape) -> int:
    """A dim of the shape, which may be counted from the end."""
    dim = whole("A dim", value, None, None)
    if not -len(shape) <= dim < len(shape):
        raise InputError(f"A tensor of the shape {shape} has no dim {dim}.")
    return dim % len(shape)


def as_dims(values: Any, shape: Shape) -> list[int]:
    """Distinct dims, from one or from a sequence."""
    listed = at_most(values, "The number of dims", MAX_NDIM) if _is_list(values) else [values]
    dims = [as_dim(value, shape) for value in listed]
    if len(set(dims)) < len(dims):
        raise InputError(f"dims={shown(values)} names a dim twice. Name each once.")
    return dims


def one_a_dim(values: Any, count: int, what: str) -> list[Any]:
    """A value for each of `count` dims, from a sequence of them or from one for all."""
    if not _is_list(values):
        return [values] * count
    if len(values) != count:
        raise InputError(f"{what}={shown(values)} has {len(values)} entries for {count} dims.")
    return list(values)


def as_widths(value: Any) -> tuple[int, int]:
    """The padding before and after a dim."""
    before, after = one_a_dim(value, 2, "padding")
    return whole("Padding", before, None, None), whole("Padding", after, None, None)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range)
