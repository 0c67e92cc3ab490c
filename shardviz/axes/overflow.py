"""Shardy's way with a reshape whose axes overflow a factor: spread one side's axes afresh."""

import math
from collections.abc import Sequence

from shardviz.axes.model.problem import Problem
from shardviz.axes.model.projection import Projection, dims_from, project, reached
from shardviz.axes.model.rule import tensor_names
from shardviz.axes.model.subaxes import Axes, axes_text, common_prefix, merged, ways
from shardviz.axes.steps import Choice, Step


def respread(problem: Problem) -> Choice | None:
    """Each side is laid out by itself, so factors that only one side has may share an axis."""
    rule = problem.rule
    if rule._op != "reshape" or not any(p.overflow for p in problem.projections):
        return None
    lists = [_all_pieces(projection) for projection in problem.projections]
    pieces = max(lists, key=ways)
    agreed: dict[int, Axes] = {}
    for dims, projection in zip(rule._tensors, problem.projections, strict=True):
        spread = _spread(pieces, list(projection.axes), rule.sizes)
        shown = project(dims, dims_from(dims, spread, rule.sizes), rule.sizes)
        for factor, axes in shown.axes.items():
            agreed[factor] = common_prefix(agreed.get(factor, axes), axes)
    lined_up = [agreed.get(factor, ()) for factor in range(len(rule.sizes))]
    cutting = {f for t in rule._tensors for dim in t for f in reached(dim, lined_up, rule.sizes)}
    assignment = tuple(axes if f in cutting else () for f, axes in enumerate(lined_up))
    leader = tensor_names(rule)[lists.index(pieces)]
    reason = (
        f"axes overflow a factor of this reshape, so {axes_text(merged(pieces))} of {leader}, "
        "which is cut the most ways, are spread over the factors afresh"
    )
    steps = [Step("follow", None, merged(pieces), "overflow", reason)]
    for name, axes in zip(rule.names, assignment, strict=True):
        if axes:
            steps.append(Step("hand_on", name, axes, "room", "it is the first with room for them"))
    return Choice(assignment, tuple(steps))


def _all_pieces(projection: Projection) -> Axes:
    return sum((axes + projection.overflow.get(f, ()) for f, axes in projection.axes.items()), ())


def _spread(pieces: Axes, factors: Sequence[int], sizes: Sequence[int]) -> list[Axes]:
    """Each piece goes to the first factors with room. From one that finds none, all go last."""
    spread: list[Axes] = [()] * len(sizes)
    for position, piece in enumerate(pieces if factors else ()):
        for factor in factors:
            shared = math.gcd(sizes[factor] // ways(spread[factor]), piece.size)
            if shared > 1:
                border = piece.pre_size * shared
                spread[factor] = merged((*spread[factor], piece.between(piece.pre_size, border)))
                piece = piece.between(border, piece.end)
        if piece.size > 1:
            spread[factors[-1]] = merged((*spread[factors[-1]], piece, *pieces[position + 1 :]))
            break
    return spread
