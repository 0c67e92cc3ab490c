"""The strategies: each gives every factor its axes, and records why."""

from collections.abc import Callable
from functools import partial, reduce

from shardviz.axes.greedy import assign_greedily
from shardviz.axes.model.problem import Problem
from shardviz.axes.model.rule import (
    NEED_REPLICATION,
    PERMUTATION,
    batching_factors,
    factors_of_kind,
    in_every_tensor,
    tensor_names,
)
from shardviz.axes.model.sharding import tiling_axes
from shardviz.axes.model.subaxes import Axes, Axis, common_prefix, merged, overlap, trimmed, ways
from shardviz.axes.overflow import respread
from shardviz.axes.search import cheapest
from shardviz.axes.steps import Choice, Step, Trim, plain_candidate


def shardy(problem: Problem, *, trim: bool = True, shared_only: bool = False) -> Choice:
    """Shardy's choice. Each option brings back one earlier rule."""
    special = respread(problem) or _compatible(problem) or _two_tensors(problem)
    if special:
        return special
    skip = NEED_REPLICATION if shared_only else None
    assignment, steps = assign_greedily(problem, trim=trim, skip=skip)
    rule = problem.rule
    for factor in factors_of_kind(rule, NEED_REPLICATION):
        freed = _shared(problem, factor, assignment) if shared_only else assignment[factor]
        assignment[factor] = ()
        if freed:
            reason = "the op needs this factor whole on every rank"
            steps.append(Step("release", rule.names[factor], freed, "needs replication", reason))
            if in_every_tensor(rule, factor):
                steps += _hand_on(problem, freed, assignment, rule.names[factor])
    if not steps:
        steps = [Step("keep", None, (), "no candidate", "no factor has a candidate it may take")]
    return Choice(tuple(assignment), tuple(steps))


def _compatible(problem: Problem) -> Choice | None:
    rule = problem.rule
    found: dict[int, Axes] = {}
    for projection in problem.projections:
        for factor, axes in projection.axes.items():
            if found.setdefault(factor, axes) != axes:
                return None
    used: list[Axis] = []
    for factor, axes in found.items():
        if axes and rule.kinds[factor] == NEED_REPLICATION:
            return None
        if any(overlap(axis, other) for axis in axes for other in used):
            return None
        used += axes
    step = Step("keep", None, (), "compatible", "the tensors agree on every factor's axes")
    return Choice(tuple(found.get(factor, ()) for factor in range(len(rule.names))), (step,))


def _two_tensors(problem: Problem) -> Choice | None:
    rule = problem.rule
    pair = [index for index, dims in enumerate(rule._tensors) if dims]
    if len(pair) != 2 or rule._before or NEED_REPLICATION in rule.kinds:
        return None

    def strength(tensor: int) -> tuple[bool, int, int, int]:
        axes = problem.projections[tensor].axes
        permutes = any(axes.get(factor) for factor in factors_of_kind(rule, PERMUTATION))
        parts = ways(tiling_axes(problem.given[tensor]))
        return not permutes, problem.elements[tensor], parts, -tensor

    winner, loser = sorted(pair, key=strength, reverse=True)
    chosen = dict(problem.projections[winner].axes)
    taken = tiling_axes(problem.given[winner])
    trims = []
    for factor, axes in problem.projections[loser].axes.items():
        if factor not in chosen:
            chosen[factor] = trimmed(axes, taken)
            if chosen[factor] != axes:
                trims.append(Trim(rule.names[factor], axes, chosen[factor]))
    criterion, why = _why_it_leads(strength(winner), strength(loser))
    candidates = tuple(
        plain_candidate(rule.names[factor], axes, problem.elements[tensor])
        for tensor in (winner, loser)
        for factor, axes in problem.projections[tensor].axes.items()
        if axes
    )
    names = tensor_names(rule)
    reason = f"{names[loser]} follows {names[winner]}, which {why}"
    step = Step("follow", None, (), criterion, reason, candidates, tuple(trims))
    return Choice(tuple(chosen[factor] for factor in range(len(rule.names))), (step,))


def _why_it_leads(winner: tuple[int, ...], loser: tuple[int, ...]) -> tuple[str, str]:
    reasons = {
        "permutation": "has no sharded permutation factor",
        "elements": f"has more elements ({winner[1]:,} against {loser[1]:,})",
        "ways": f"is split more ways ({winner[2]} against {loser[2]})",
        "earlier tensor": "is as large, is split as many ways and comes first",
    }
    return next(why for why, a, b in zip(reasons.items(), winner, loser, strict=True) if a != b)


def _shared(problem: Problem, factor: int, assignment: list[Axes]) -> Axes:
    """The start of a factor's axes that all its tensors have and no other factor took."""
    lists = [p.axes[factor] for p in problem.projections if factor in p.axes]
    return trimmed(reduce(common_prefix, lists), sum(assignment, ()))


def _hand_on(problem: Problem, freed: Axes, assignment: list[Axes], giver: str) -> list[Step]:
    """Give freed axes to the batching factors, in place, for as long as they divide evenly."""
    rule = problem.rule
    steps = []
    for factor in batching_factors(rule):
        room, uneven = divmod(rule.sizes[factor], ways(assignment[factor]))
        count = 0
        while room and not uneven and count < len(freed) and room % freed[count].size == 0:
            room //= freed[count].size
            count += 1
        if count:
            assignment[factor] = merged(assignment[factor] + freed[:count])
            reason = f"it is in every tensor and has room for these axes of {giver}"
            steps.append(Step("hand_on", rule.names[factor], freed[:count], "batching", reason))
            freed = freed[count:]
    return steps


STRATEGIES: dict[str, Callable[[Problem], Choice]] = {
    "shardy": shardy,
    "erase": partial(shardy, trim=False),
    "common_prefix": partial(shardy, shared_only=True),
    "best": lambda problem: cheapest(problem, shardy(problem)),
}
