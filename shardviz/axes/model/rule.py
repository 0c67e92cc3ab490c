"""A rule: how the dims of an op's tensors are made of factors."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from shardviz.axes.model.limits import MAX_FACTORS, MAX_NDIM, MAX_TENSORS, check_limit
from shardviz.errors import InputError

PASS_THROUGH = "pass_through"
REDUCTION = "reduction"
PERMUTATION = "permutation"
NEED_REPLICATION = "need_replication"

# Ops that are an einsum if their rule can be. "op" is that of a rule given as text.
PLAIN_OPS = ("op", "einsum", "matmul", "elementwise", "transpose", "reduce")

Shape = tuple[int, ...]
Dims = tuple[tuple[int, ...], ...]  # For each dim of a tensor, its factors, major first.


@dataclass(frozen=True, repr=False)
class Rule:
    """An op as factors. Make one with `as_rule`, or with `einsum`, `reshape` and their kin.

    >>> print(sv.axes.matmul((8, 32), (32, 16)))
    ([i, k], [k, j])->([i, j]) {i=8, j=16, k=32} reduction={k}

    `operands` and `results` hold factor numbers, which index `names`, `sizes` and `kinds`. Every
    factor is in some tensor and in none twice; no result has a reduction factor.
    """

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    kinds: tuple[str, ...]
    blocked: frozenset[int] = frozenset()
    custom: bool = False
    _shapes: tuple[Shape, ...] | None = field(default=None, compare=False)
    _op: str = field(default="op", compare=False)  # the name of the op that it was built for

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The operands' shapes, then the results'."""
        return self._shapes or product_shapes(self)

    @cached_property
    def _tensors(self) -> tuple[Dims, ...]:
        return self.operands + self.results

    @cached_property
    def _factors_in(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(factor for dim in dims for factor in dim) for dims in self._tensors)

    @cached_property
    def _before(self) -> dict[int, set[int]]:
        """For each factor that follows another in some dim, those directly before it."""
        before: dict[int, set[int]] = {}
        for dims in self._tensors:
            for dim in dims:
                for major, minor in pairwise(dim):
                    before.setdefault(minor, set()).add(major)
        return before

    def __str__(self) -> str:
        sides = [
            ", ".join(dims_text(self, dims) for dims in side)
            for side in (self.operands, self.results)
        ]
        text = f"({sides[0]})->({sides[1]})"
        if self.names:
            sizes = (f"{name}={size}" for name, size in zip(self.names, self.sizes, strict=True))
            text += " {" + ", ".join(sizes) + "}"
        groups = {
            kind: factors_of_kind(self, kind) for kind in (REDUCTION, NEED_REPLICATION, PERMUTATION)
        }
        for word, factors in {**groups, "blocked_propagation": sorted(self.blocked)}.items():
            if factors:
                text += f" {word}={{{', '.join(self.names[factor] for factor in factors)}}}"
        return text + (", custom" if self.custom else "")

    __repr__ = __str__


def dims_text(rule: Rule, dims: Dims) -> str:
    return "[" + ", ".join("".join(rule.names[factor] for factor in dim) for dim in dims) + "]"


def factor_name(factor: int) -> str:
    """Shardy's name for a factor: i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"


def factors_of_kind(rule: Rule, kind: str) -> list[int]:
    return [factor for factor, its in enumerate(rule.kinds) if its == kind]


def product_shapes(rule: Rule) -> tuple[Shape, ...]:
    return tuple(
        tuple(math.prod(rule.sizes[factor] for factor in dim) for dim in dims)
        for dims in rule._tensors
    )


def in_every_tensor(rule: Rule, factor: int) -> bool:
    """Whether every tensor that is not a scalar has the factor."""
    return all(factor in factors for factors in rule._factors_in if factors)


def batching_factors(rule: Rule) -> list[int]:
    return [f for f in factors_of_kind(rule, PASS_THROUGH) if in_every_tensor(rule, f)]


def tensor_names(rule: Rule) -> list[str]:
    operands = [f"operand {index}" for index in range(len(rule.operands))]
    return operands + [f"result {index}" for index in range(len(rule.results))]


def checked(rule: Rule) -> Rule:
    """The rule, if it keeps its invariants."""
    check_limit("The number of factors", len(rule.names), MAX_FACTORS)
    check_limit("The number of tensors", len(rule._tensors), MAX_TENSORS)
    if not rule._tensors:
        raise InputError("The rule has no tensors. Give it an operand or a result.")
    for index, (tensor, dims) in enumerate(zip(tensor_names(rule), rule._tensors, strict=True)):
        check_limit(f"The number of dims of {tensor}", len(dims), MAX_NDIM)
        _check_tensor(rule, tensor, dims, is_result=index >= len(rule.operands))
    used = {factor for factors in rule._factors_in for factor in factors}
    for factor, name in enumerate(rule.names):
        if factor not in used:
            raise InputError(f"Factor {name} has a size but is in no tensor. Remove it.")
    return rule


def _check_tensor(rule: Rule, tensor: str, dims: Dims, is_result: bool) -> None:
    seen = set()
    for dim in dims:
        for factor in dim:
            name = rule.names[factor]
            if factor in seen:
                raise InputError(f"Factor {name} is in {tensor} twice. Give one use a new name.")
            seen.add(factor)
            if len(dim) > 1 and rule.sizes[factor] == 1:
                raise InputError(
                    f"Factor {name} has size 1 but shares a dim of {tensor}. Leave it out there."
                )
            if is_result and rule.kinds[factor] == REDUCTION:
                raise InputError(
                    f"Factor {name} is a reduction, so it cannot be in {tensor}. "
                    "Remove it from one of the two."
                )
