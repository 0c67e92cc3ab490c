"""A floor under the cost of every assignment that starts in a given way.

Once it is settled how many ways each factor is cut, all tile sizes are known. The first pieces of
a dim's axes then confine each rank's tile to a range, and the rank can keep no more of its given
tile than lies in that range. With all pieces known, that is exactly what it keeps.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from shardviz.axes.boxes import boxes_of, total
from shardviz.axes.limits import CACHED_NUMBERS
from shardviz.axes.model.mesh import index_on
from shardviz.axes.model.problem import Problem
from shardviz.axes.model.rule import REDUCTION, factors_of_kind
from shardviz.axes.model.shapes import ITEM_SIZES
from shardviz.axes.model.subaxes import Axes, after, lies_in, merged, ways


class Floor:
    """One tensor's floor. `cuts` are the ways of each factor, and `begun` its first pieces."""

    def __init__(self, problem: Problem, tensor: int) -> None:
        rule = problem.rule
        self._mesh, self._nested = problem.mesh, problem.nested
        self._dims, self._shape = rule._tensors[tensor], problem.shapes[tensor]
        self._given = problem.given[tensor]
        self._boxes = boxes_of(self._shape, self._given)
        self._itemsize = ITEM_SIZES[problem.dtypes[tensor]]
        self._replicated = problem.elements[tensor] * self._mesh.size
        self._is_result = tensor >= len(rule.operands)
        self._given_elements = total(self._boxes.sizes())
        # Sums that stay pending cost nothing, so then the floor leaves the reduction out.
        reduces = self._is_result and not self._given.unreduced
        self._reductions = factors_of_kind(rule, REDUCTION) if reduces else []
        self.factors = {*rule._factors_in[tensor], *self._reductions}  # those that it depends on
        self._reach = lru_cache(CACHED_NUMBERS // self._mesh.size)(self._reach_in_dim)
        self._fits, self._places = lru_cache(None)(lies_in), lru_cache(None)(_places_to_scatter)

    def bytes(self, cuts: Sequence[int], begun: Sequence[Axes]) -> int:
        kept, parts = None, 1
        for dim, factors in enumerate(self._dims):
            start, count = _start_of_dim(factors, cuts, begun)
            reach = self._reach(dim, start, count)
            kept = reach if kept is None else kept * reach
            parts *= count
        running = self._replicated // parts
        needed = self._given_elements if self._is_result else running
        elements = 0 if kept is None else max(0, needed - self._sum(kept))
        if self._reductions:
            group = math.prod(cuts[factor] for factor in self._reductions)
            halves = 1 if self._scatters(group, cuts, begun) else 2
            elements += halves * (running - running // group)
        return elements * self._itemsize

    def _sum(self, counts: np.ndarray) -> int:
        return int(np.add.reduce(counts)) if self._replicated < 2**63 else total(counts)

    def _scatters(self, group: int, cuts: Sequence[int], begun: Sequence[Axes]) -> bool:
        """Whether the reduced axes may yet all cut dims of the result that are only sliced."""
        places: Axes = ()
        room = 1
        for factors, axes in zip(self._dims, self._given.dims, strict=True):
            start, count = _start_of_dim(factors, cuts, begun)
            if found := self._places(axes, start, count, group):
                places += found
                room *= math.gcd(ways(found), ways(axes) // count)
        pieces = (piece for factor in self._reductions for piece in begun[factor])
        return room % group == 0 and all(self._fits(piece, places) for piece in pieces)

    def _reach_in_dim(self, dim: int, start: Axes, parts: int) -> np.ndarray:
        """For each rank, the most of its given range that its tile can cover."""
        length = self._shape[dim]
        if self._nested and length % parts:
            start = ()  # DTensor's uneven tiles lie elsewhere, and are no longer.
        tile = -(-length // parts)
        span = tile * (parts // ways(start))
        first = index_on(self._mesh, start) * span
        low = np.maximum(first, self._boxes.starts[dim])
        high = np.minimum(first + span, self._boxes.stops[dim])
        return np.minimum(np.maximum(high - low, 0), tile)


def _places_to_scatter(axes: Axes, start: Axes, count: int, group: int) -> Axes:
    """Those of a result dim's axes that may come straight after the ones that it runs with."""
    rest = after(axes, merged(start))
    if rest is None or ways(axes) % count:
        return ()
    if ways(start) < count:
        return rest if ways(axes) > count else ()
    return tuple(axis for at, axis in enumerate(rest, 1) if group % ways(rest[:at]) == 0)


def _start_of_dim(
    factors: Sequence[int], cuts: Sequence[int], begun: Sequence[Axes]
) -> tuple[Axes, int]:
    """The known start of a dim's axes, and how many ways it will be cut."""
    if len(factors) == 1:
        return begun[factors[0]], cuts[factors[0]]
    start: Axes = ()
    count = 1
    for factor in factors:
        if ways(start) == count:
            start += begun[factor]
        count *= cuts[factor]
    return start, count
