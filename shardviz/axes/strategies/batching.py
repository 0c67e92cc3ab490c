"""How Shardy hands the axes of factors that must be whole to the batching factors."""

from itertools import product

from shardviz.axes.model.problem import Problem
from shardviz.axes.model.releases import DIVIDES_MAJOR_FACTORS, HANDS_ON_SUB_AXES
from shardviz.axes.model.rule import batching_factors
from shardviz.axes.model.subaxes import Axes, merged, ways
from shardviz.axes.strategies.steps import Step


def hand_on(problem: Problem, freed: dict[int, Axes], assignment: list[Axes]) -> list[Step]:
    """Add the axes that these factors gave up to `assignment`, for as long as they divide evenly.

    Whole axes go first. Newer releases then split what is left, and take from the minor end.
    Of several factors that give, the nth starts at the nth of those that have room.
    """
    rule, left = problem.rule, dict(freed)
    from_minor = problem.jaxlib >= DIVIDES_MAJOR_FACTORS
    rounds = (False, True) if problem.jaxlib >= HANDS_ON_SUB_AXES else (False,)
    parts = {taker: ways(assignment[taker]) for taker in batching_factors(rule)}
    handed: dict[tuple[int, int], Axes] = dict.fromkeys(product(freed, parts), ())
    sizes = rule.sizes
    takers = [one for one in parts if sizes[one] > parts[one] and not sizes[one] % parts[one]]
    pairs = [
        (giver, takers[(first + offset) % len(takers)])
        for first, giver in enumerate(freed)
        for offset in range(len(takers))
    ]
    for may_split, (giver, taker) in product(rounds, pairs):
        room, uneven = divmod(sizes[taker], parts[taker])
        if room and not uneven:
            axes, left[giver] = _fitting(left[giver], room, may_split, from_minor)
            so_far = handed[giver, taker]
            handed[giver, taker] = merged(axes + so_far if from_minor else so_far + axes)
            parts[taker] *= ways(axes)
    steps = []
    for (giver, taker), axes in handed.items():
        if axes:
            assignment[taker] = merged(assignment[taker] + axes)
            reason = f"it is in every tensor and has room for these axes of {rule.names[giver]}"
            steps.append(Step("hand_on", rule.names[taker], axes, "batching", reason))
    return steps


def _fitting(axes: Axes, room: int, may_split: bool, from_minor: bool) -> tuple[Axes, Axes]:
    """The axes at one end of a list that divide `room`, and the rest."""
    step = -1 if from_minor else 1
    rest, taken = list(axes[::step]), []
    while rest and room % rest[0].size == 0:
        room //= rest[0].size
        taken.append(rest.pop(0))
    if may_split and rest and room > 1 and rest[0].size % room == 0:
        axis = rest[0]
        border = axis.end // room if from_minor else axis.pre_size * room
        halves = axis.between(axis.pre_size, border), axis.between(border, axis.end)
        part, rest[0] = halves[::step]
        taken.append(part)
    return tuple(taken[::step]), tuple(rest[::step])
