"""Shardy's own path for a reshape whose axes overflow a factor."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise, takewhile

from shardviz.axes.model.problem import Assignment, Problem
from shardviz.axes.model.projection import Projection, dims_from, reached
from shardviz.axes.model.releases import DIVIDES_MAJOR_FACTORS, KEEPS_UNEVEN_RESHAPES
from shardviz.axes.model.rule import PASS_THROUGH, Dims, Rule, in_every_tensor, tensor_names
from shardviz.axes.model.subaxes import Axes, axes_text, common_prefix, merged, ways
from shardviz.axes.strategies.steps import AxisChoice, Step


def overflowing_reshape(problem: Problem) -> AxisChoice | None:
    """The choice for such a reshape; None for any other op."""
    if problem.rule._op != "reshape" or not any(p.overflow for p in problem.projections):
        return None
    return (problem.jaxlib >= KEEPS_UNEVEN_RESHAPES and _kept(problem)) or _respread(problem)


def _kept(problem: Problem) -> AxisChoice | None:
    """Both sides stay as they are if whole axes, even or not, fall on the same factors in both."""
    sides = zip(problem.rule._tensors, problem.given, strict=True)
    before, after = (_whole_axes(problem, dims, given.dims) for dims, given in sides)
    if before != after or (
        problem.jaxlib >= DIVIDES_MAJOR_FACTORS and _has_spare_axes(problem, before)
    ):
        return None
    reason = "both sides of this reshape have the same axes on each factor, though some overflow"
    return AxisChoice(before, (Step("keep", None, (), "compatible", reason),))


def _whole_axes(problem: Problem, dims: Dims, sharded: Sequence[Axes]) -> Assignment:
    """Each factor's axes, if it takes them from its dim until it is full and splits none."""
    sizes = problem.rule.sizes
    found: list[Axes] = [()] * len(sizes)
    for factors, axes in zip(dims, sharded, strict=True):
        open_factors = list(factors)
        for axis in axes:
            found[factor := open_factors[0]] += (axis,)
            if ways(found[factor]) == sizes[factor] and len(open_factors) > 1:
                del open_factors[0]
    return tuple(found)


def _has_spare_axes(problem: Problem, assignment: Assignment) -> bool:
    """Whether a dim that is split or joined has an axis after those that leave one element."""
    operand, result = problem.rule._tensors
    return any(
        len(axes) > 1 and ways(axes[:-1]) >= length and not (dim in operand and dim in result)
        for dims, shape in zip((operand, result), problem.shapes, strict=True)
        for dim, length, axes in zip(
            dims, shape, dims_from(dims, assignment, problem.rule.sizes), strict=True
        )
    )


def _respread(problem: Problem) -> AxisChoice:
    """Spread one side's axes afresh."""
    rule = problem.rule
    lists = [_all_subaxes(projection) for projection in problem.projections]
    subaxes = max(lists, key=ways)
    assignment = _lined_up(problem, subaxes)
    leader = tensor_names(rule)[lists.index(subaxes)]
    reason = (
        f"axes overflow a factor of this reshape, so {axes_text(merged(subaxes))} of {leader}, "
        "which is sharded the most ways, are spread over the factors afresh"
    )
    steps = [Step("follow", None, merged(subaxes), "overflow", reason)]
    for name, axes in zip(rule.names, assignment, strict=True):
        if axes:
            steps.append(Step("hand_on", name, axes, "room", "it is the first with room for them"))
    return AxisChoice(assignment, tuple(steps))


def _lined_up(problem: Problem, subaxes: Axes) -> Assignment:
    """Each side is laid out by itself, and a factor keeps the axes that the two agree on.

    In older releases factors that only one side has take part, and so may share an axis. In newer
    ones, sides that still differ are not sharded at all.
    """
    rule, is_strict = problem.rule, problem.jaxlib >= DIVIDES_MAJOR_FACTORS
    usable = _shared_factors(rule) if is_strict else range(len(rule.sizes))
    agreed: dict[int, Axes] = {}
    for dims, projection in zip(rule._tensors, problem.projections, strict=True):
        factors = [factor for factor in projection.axes if factor in usable]
        spread = _spread(subaxes, factors, rule.sizes)
        shown = problem.projected(dims, dims_from(dims, spread, rule.sizes))
        for factor, axes in shown.axes.items():
            agreed[factor] = common_prefix(agreed.get(factor, axes), axes)
    lined_up = [agreed.get(f, ()) if f in usable else () for f in range(len(rule.sizes))]
    before, after = (
        {f for dim in dims for f in reached(dim, lined_up, rule.sizes) if lined_up[f]}
        for dims in rule._tensors
    )
    assignment = tuple(axes if f in before | after else () for f, axes in enumerate(lined_up))
    is_dropped = is_strict and (
        before != after or _has_spare_axes(problem, assignment) or _spills(rule, assignment)
    )
    return ((),) * len(assignment) if is_dropped else assignment


def _spills(rule: Rule, assignment: Assignment) -> bool:
    """Whether a factor has only the rest of the last one's axis, and is too small for it."""
    return any(
        len(assignment[minor]) == 1
        and ways(assignment[minor]) > rule.sizes[minor]
        and len(merged(assignment[major][-1:] + assignment[minor])) == 1 <= len(assignment[major])
        for dims in rule._tensors
        for dim in dims
        for major, minor in pairwise(dim)
    )


def _shared_factors(rule: Rule) -> set[int]:
    """The plain factors that both sides have, as they have all that come before them in a dim."""
    before, after = (
        {f for dim in dims for f in takewhile(partial(in_every_tensor, rule), dim)}
        for dims in rule._tensors
    )
    return {factor for factor in before & after if rule.kinds[factor] == PASS_THROUGH}


def _all_subaxes(projection: Projection) -> Axes:
    return sum((axes + projection.overflow.get(f, ()) for f, axes in projection.axes.items()), ())


def _spread(subaxes: Axes, factors: Sequence[int], sizes: Sequence[int]) -> list[Axes]:
    """Each sub-axis goes to the first factors with room. From one that finds none, all go last."""
    spread: list[Axes] = [()] * len(sizes)
    for position, subaxis in enumerate(subaxes if factors else ()):
        for factor in factors:
            shared = math.gcd(sizes[factor] // ways(spread[factor]), subaxis.size)
            if shared > 1:
                border = subaxis.pre_size * shared
                spread[factor] = merged(
                    (*spread[factor], subaxis.between(subaxis.pre_size, border))
                )
                subaxis = subaxis.between(border, subaxis.end)
        if subaxis.size > 1:
            spread[factors[-1]] = merged((*spread[factors[-1]], subaxis, *subaxes[position + 1 :]))
            break
    return spread
