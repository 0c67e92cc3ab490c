"""The general case: factors take axes one candidate at a time, the strongest first."""

import operator

from shardviz.axes.model.problem import Problem
from shardviz.axes.model.rule import NEED_REPLICATION, PASS_THROUGH, PERMUTATION, REDUCTION
from shardviz.axes.model.subaxes import Axes, axes_text, is_prefix, trimmed, ways
from shardviz.axes.steps import Candidate, Step, Trim

_KINDS = (NEED_REPLICATION, PERMUTATION, REDUCTION, PASS_THROUGH)
_CRITERIA = ("weight", "kind", "gain", "later factor", "more pieces", "axis order")

# A candidate is held as its sort key, one field for each criterion; the greatest wins.
_Key = tuple[int, int, int, int, int, Axes]


def assign_greedily(
    problem: Problem, *, trim: bool = True, skip: str | None = None
) -> tuple[list[Axes], list[Step]]:
    """Without `trim` a conflicting candidate is dropped. Factors of the kind `skip` get nothing."""
    rule = problem.rule
    assignment: list[Axes] = [()] * len(rule.names)
    steps = []
    full: set[int] = set()  # A factor that was exactly full stays in here if it grows further.
    keys = _candidates(problem, skip)
    while keys:
        keys.sort(reverse=True)
        waiting = {factor for factor, majors in rule._before.items() if not majors <= full}
        eligible = [key for key in keys if key[3] not in waiting]
        if not eligible:
            break
        *_, factor, _, axes = eligible[0]
        assignment[factor] = axes
        if ways(axes) == rule.sizes[factor]:
            full.add(factor)
        ranked = eligible + [key for key in keys if key[3] in waiting] if waiting else keys
        field = tuple(
            Candidate(rule.names[f], pieces, weight, gain, f not in waiting)
            for weight, _, gain, f, _, pieces in ranked
        )
        keys, cuts = _remaining(keys, factor, assignment, trim)
        trims = tuple(Trim(rule.names[f], before, kept) for f, before, kept in cuts)
        steps.append(
            Step("assign", rule.names[factor], axes, *_why(problem, eligible), field, trims)
        )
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
    """The candidates left once the winner has its axes, and those that were cut on the way."""
    taken = assignment[winner]
    left, cuts = [], []
    for weight, kind, _, factor, _, axes in keys:
        if factor == winner:
            if axes == taken or not is_prefix(taken, axes):
                continue
            gain = ways(axes) // ways(taken)
        elif (kept := trimmed(axes, taken)) is axes:
            gain = ways(axes)
        else:
            survives = trim and kept != assignment[factor]
            cuts.append((factor, axes, kept if survives else ()))
            if not survives:
                continue
            axes, gain = kept, ways(kept) // ways(assignment[factor])
        left.append((weight, kind, gain, factor, len(axes), axes))
    return left, cuts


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
