"""Rules for the ops that Shardy has none for until XLA has rewritten them.

Without a rule, shardings stop at an op, and everything behind it looks replicated.
"""

import re
from typing import Any

from shardviz.axes.model.rule import (
    NEED_REPLICATION,
    PASS_THROUGH,
    PERMUTATION,
    REDUCTION,
    Rule,
    factor_name,
)

_ELEMENTWISE = re.compile(
    r"chlo\.(a?(cos|sin|tan)h?|_asin_acos_kernel|bessel_i1e|conj|(di|l|poly)gamma|erf(c|_inv)?"
    r"|is_(neg_|pos_)?inf|mulhi|next_after|square|zeta|broadcast_\w+)"
)


class _Builder:
    """Hands out factors, and writes the rule that they make."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._kinds: list[str] = []

    def factor(self, size: int, kind: str = PASS_THROUGH) -> int:
        self._sizes.append(size)
        self._kinds.append(kind)
        return len(self._sizes) - 1

    def whole(self, size: int) -> int:
        """A factor that every rank needs all of, and that takes no axes from its neighbours."""
        return self.factor(size, NEED_REPLICATION)

    def rule(self, operands: list[list[int]], results: list[list[int]]) -> str:
        inputs, outputs = (tuple(tuple(zip(dims)) for dims in side) for side in (operands, results))
        names = tuple(map(factor_name, range(len(self._sizes))))
        blocked = frozenset(f for f, kind in enumerate(self._kinds) if kind == NEED_REPLICATION)
        return str(Rule(inputs, outputs, names, tuple(self._sizes), tuple(self._kinds), blocked))


def supplied_rule(op: Any) -> str | None:
    """The text of a rule for a `chlo` op, or None if it has one or we know of none."""
    shapes = [tuple(value.type.shape) for value in (*op.operands, *op.results)]
    if "sdy.sharding_rule" in op.attributes or any(
        length <= 0 for shape in shapes for length in shape
    ):
        return None
    if op.name == "chlo.top_k":
        return _top_k(*shapes[:2])
    if op.name == "chlo.ragged_dot":
        lhs, rhs, group_sizes, _ = shapes
        numbers = str(op.attributes["ragged_dot_dimension_numbers"])
        return _ragged_dot(lhs, rhs, group_sizes, numbers)
    if _ELEMENTWISE.fullmatch(op.name) and set(shapes) <= {shapes[-1], ()}:
        builder = _Builder()
        dims = [builder.factor(length) for length in shapes[-1]]
        return builder.rule([dims if shape else [] for shape in shapes[:-1]], [dims])
    return None


def _top_k(operand: tuple[int, ...], result: tuple[int, ...]) -> str:
    builder = _Builder()
    batch = [builder.factor(length) for length in operand[:-1]]
    searched, kept = builder.whole(operand[-1]), builder.whole(result[-1])
    return builder.rule([[*batch, searched]], [[*batch, kept]] * 2)


def _ragged_dot(
    lhs: tuple[int, ...], rhs: tuple[int, ...], group_sizes: tuple[int, ...], numbers: str
) -> str:
    """A matmul whose rows meet the weights of their group. Which rows those are is data, so the
    ragged dim and the groups are permutation factors: split either, and the cost is unknown."""

    def dims(name: str) -> list[int]:
        listed = re.search(rf"{name}_dimensions = \[([^\]]*)\]", numbers)
        return [int(dim) for dim in re.findall(r"\d+", listed[1])] if listed else []

    builder, ragged = _Builder(), dims("lhs_ragged")[0]
    batch, summed = dims("lhs_batching"), dims("lhs_contracting")

    def kind(dim: int) -> str:
        return REDUCTION if dim in summed else PERMUTATION if dim == ragged else PASS_THROUGH

    left = [builder.factor(length, kind(dim)) for dim, length in enumerate(lhs)]
    shared = dict(zip(dims("rhs_batching") + dims("rhs_contracting"), batch + summed, strict=True))
    groups = dims("rhs_group")
    right = [
        left[shared[dim]]
        if dim in shared
        else builder.factor(n, PERMUTATION if dim in groups else PASS_THROUGH)
        for dim, n in enumerate(rhs)
    ]
    result = [builder.factor(group_sizes[-1], PERMUTATION)] if ragged in summed else []
    result += [left[dim] for dim in batch]
    result += [factor for dim, factor in enumerate(left) if dim not in batch + summed]
    result += [factor for dim, factor in enumerate(right) if dim not in [*shared, *groups]]
    return builder.rule([left, right, [builder.whole(length) for length in group_sizes]], [result])
