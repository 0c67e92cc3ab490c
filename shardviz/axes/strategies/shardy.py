"""Shardy's choice of axes for each factor: three special cases, and else a greedy assignment."""

import operator
from functools import reduce

from shardviz.axes.model.problem import Problem
from shardviz.axes.model.releases import DIVIDES_MAJOR_FACTORS
from shardviz.axes.model.rule import (
    NEED_REPLICATION,
    PASS_THROUGH,
    PERMUTATION,
    REDUCTION,
    factors_of_kind,
    in_every_tensor,
    tensor_names,
)
from shardviz.axes.model.sharding import tiling_axes
from shardviz.axes.model.subaxes import (
    Axes,
    AxisRef,
    axes_text,
    common_prefix,
    is_prefix,
    overlap,
    trimmed,
    ways,
)
from shardviz.axes.strategies.batching import hand_on
from shardviz.axes.strategies.reshapes import overflowing_reshape
from shardviz.axes.strategies.steps import AxisChoice, Candidate, Step, Trim, plain_candidate

_KINDS = (NEED_REPLICATION, PERMUTATION, REDUCTION, PASS_THROUGH)
_CRITERIA = ("weight", "kind", "gain", "later factor", "more pieces", "axis order")

# A candidate is held as its sort key, one field for each criterion; the greatest wins.
_Key = tuple[int, int, int, int, int, Axes]


def shardy(problem: Problem, *, trim: bool = True, shared_only: bool = False) -> AxisChoice:
    """Shardy's choice. Each option brings back one earlier rule."""
    special = overflowing_reshape(problem) or _compatible(problem) or _two_tensors(problem)
    if special:
        return special
    skip = NEED_REPLICATION if shared_only else None
    assignment, steps = _assign_greedily(problem, trim=trim, skip=skip)
    rule = problem.rule
    given_up: dict[int, Axes] = {}
    for factor in factors_of_kind(rule, NEED_REPLICATION):
        freed = _shared(problem, factor, assignment) if shared_only else assignment[factor]
        assignment[factor] = ()
        if freed:
            reason = "the op needs this factor whole on every rank"
            steps.append(Step("release", rule.names[factor], freed, "needs replication", reason))
        if freed and in_every_tensor(rule, factor):
            if problem.jaxlib >= DIVIDES_MAJOR_FACTORS:
                given_up[factor] = freed
            else:
                steps += hand_on(problem, {factor: freed}, assignment)
    if given_up:
        steps += hand_on(problem, given_up, assignment)
    if not steps:
        steps = [Step("keep", None, (), "no candidate", "no factor has a candidate it may take")]
    return AxisChoice(tuple(assignment), tuple(steps))


def _compatible(problem: Problem) -> AxisChoice | None:
    rule = problem.rule
    found: dict[int, Axes] = {}
    for projection in problem.projections:
        for factor, axes in projection.axes.items():
            if found.setdefault(factor, axes) != axes:
                return None
    used: list[AxisRef] = []
    for factor, axes in found.items():
        if axes and rule.kinds[factor] == NEED_REPLICATION:
            return None
        if any(overlap(axis, other) for axis in axes for other in used):
            return None
        used += axes
    step = Step("keep", None, (), "compatible", "the tensors agree on every factor's axes")
    return AxisChoice(tuple(found.get(factor, ()) for factor in range(len(rule.names))), (step,))


def _two_tensors(problem: Problem) -> AxisChoice | None:
    rule = problem.rule
    pair = [index for index, dims in enumerate(rule._tensors) if dims]
    whole = factors_of_kind(rule, NEED_REPLICATION)
    if len(pair) != 2 or rule._before or (whole and not _are_unit_dims(problem, whole)):
        return None
    costly = (*factors_of_kind(rule, PERMUTATION), *whole)
    is_costly = {t: any(map(problem.projections[t].axes.get, costly)) for t in pair}
    if whole and all(is_costly.values()):
        return None

    def strength(tensor: int) -> tuple[bool, int, int, int]:
        parts = ways(tiling_axes(problem.given[tensor]))
        return not is_costly[tensor], problem.elements[tensor], parts, -tensor

    winner, loser = sorted(pair, key=strength, reverse=True)
    chosen = dict(problem.projections[winner].axes)
    taken = tiling_axes(problem.given[winner])
    trims = []
    for factor, axes in problem.projections[loser].axes.items():
        if factor not in chosen:
            chosen[factor] = trimmed(axes, taken)
            if chosen[factor] != axes:
                trims.append(Trim(rule.names[factor], axes, chosen[factor]))
    chosen |= dict.fromkeys(whole, ())
    criterion, why = _why_it_leads(strength(winner), strength(loser))
    weights: dict[tuple[int, Axes], int] = {}
    for tensor in (winner, loser):
        for held in problem.projections[tensor].axes.items():
            weights[held] = weights.get(held, 0) + problem.elements[tensor]
    candidates = tuple(
        plain_candidate(rule.names[factor], axes, weight)
        for (factor, axes), weight in weights.items()
        if axes
    )
    names = tensor_names(rule)
    reason = f"{names[loser]} follows {names[winner]}, which {why}"
    step = Step("follow", None, (), criterion, reason, candidates, tuple(trims))
    return AxisChoice(tuple(chosen[factor] for factor in range(len(rule.names))), (step,))


def _are_unit_dims(problem: Problem, factors: list[int]) -> bool:
    """Newer releases look past a dim of length 1 that an op adds or drops."""
    rule = problem.rule
    return problem.jaxlib >= DIVIDES_MAJOR_FACTORS and all(
        rule.sizes[factor] == 1 and not in_every_tensor(rule, factor) for factor in factors
    )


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


def _assign_greedily(
    problem: Problem, *, trim: bool = True, skip: str | None = None
) -> tuple[list[Axes], list[Step]]:
    """The general case: factors take axes one candidate at a time, the strongest first.

    Without `trim` a conflicting candidate is dropped. Factors of the kind `skip` get nothing.
    """
    rule = problem.rule
    assignment: list[Axes] = [()] * len(rule.names)
    steps = []
    full: set[int] = set()  # A factor that was exactly full stays in here if it grows further.
    # The factors whose axes must divide them, since another follows them in some dim.
    even = set().union(*rule._before.values() if problem.jaxlib >= DIVIDES_MAJOR_FACTORS else ())
    keys = _candidates(problem, skip)
    while keys:
        keys.sort(reverse=True)
        waiting = {factor for factor, majors in rule._before.items() if not majors <= full}
        eligible = [
            key
            for key in keys
            if key[3] not in waiting and not (key[3] in even and rule.sizes[key[3]] % ways(key[5]))
        ]
        if not eligible:
            break
        *_, factor, _, axes = eligible[0]
        assignment[factor] = axes
        if ways(axes) == rule.sizes[factor]:
            full.add(factor)
        ranked = eligible + [key for key in keys if key[3] in waiting] if waiting else keys
        field: dict[tuple[int, Axes], Candidate] = {}
        for weight, _, gain, f, _, subaxes in ranked:
            if (f, subaxes) not in field:  # trimming can make two equal; the stronger counts
                field[f, subaxes] = Candidate(
                    rule.names[f], subaxes, weight, gain, f not in waiting
                )
        keys, losses = _remaining(keys, factor, assignment, trim)
        trims = tuple(Trim(rule.names[f], before, kept) for f, before, kept in losses)
        why = _why(problem, eligible)
        steps.append(Step("assign", rule.names[factor], axes, *why, (*field.values(),), trims))
    return assignment, steps


def _candidates(problem: Problem, skip: str | None) -> list[_Key]:
    kinds = problem.rule.kinds
    held: dict[int, dict[Axes, int]] = {}
    for projection, elements in zip(problem.projections, problem.elements, strict=True):
        for factor, axes in projection.axes.items():
            if axes and kinds[factor] != skip:
                lists = held.setdefault(factor, {})
                lists[axes] = lists.get(axes, 0) + elements
    keys = []
    for factor, lists in held.items():
        kind = _KINDS.index(kinds[factor])
        for prefix in {axes[:end] for axes in lists for end in range(1, len(axes) + 1)}:
            weight = sum([count for axes, count in lists.items() if is_prefix(prefix, axes)])
            keys.append((weight, kind, ways(prefix), factor, len(prefix), prefix))
    return keys


def _remaining(
    keys: list[_Key], winner: int, assignment: list[Axes], trim: bool
) -> tuple[list[_Key], list[tuple[int, Axes, Axes]]]:
    """The candidates left once the winner has its axes, and those that were trimmed on the way."""
    taken = assignment[winner]
    left, losses = [], []
    for weight, kind, _, factor, _, axes in keys:
        if factor == winner:
            if axes == taken or not is_prefix(taken, axes):
                continue
            gain = ways(axes) // ways(taken)
        elif (kept := trimmed(axes, taken)) is axes:
            gain = ways(axes)
        else:
            survives = trim and kept != assignment[factor]
            losses.append((factor, axes, kept if survives else ()))
            if not survives:
                continue
            axes, gain = kept, ways(kept) // ways(assignment[factor])
        left.append((weight, kind, gain, factor, len(axes), axes))
    return left, losses


def _why(problem: Problem, eligible: list[_Key]) -> tuple[str, str]:
    """The criterion that set the winner apart from the runner-up, and the same in words."""
    best = eligible[0]
    # Trimming can leave two equal candidates, and a candidate is not its own rival.
    rival = next((key for key in eligible if (key[3], key[5]) != (best[3], best[5])), None)
    if rival is None:
        return "unopposed", "no other candidate is eligible"
    criterion = _CRITERIA[list(map(operator.eq, best, rival)).index(False)]
    match criterion:
        case "weight":
            why = f"more data already lies that way ({best[0]:,} elements against {rival[0]:,})"
        case "kind":
            ours, theirs = (_KINDS[key[1]].replace("_", "-") for key in (best, rival))
            why = f"a {ours} factor goes before a {theirs} factor of equal weight"
        case "gain":
            why = f"it weighs the same and splits the work more ways ({best[2]} against {rival[2]})"
        case "later factor":
            why = "all else is equal, and the later factor wins"
        case "more pieces":
            why = "all else is equal, and the longer list wins"
        case _:
            why = "all else is equal, and the later axis name wins"
    return (
        criterion,
        f"it beats {axes_text(rival[5])} on {problem.rule.names[rival[3]]}, because {why}",
    )
