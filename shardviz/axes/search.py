"""The cheapest assignment, by branch and bound.

First settle how many ways each factor is cut. Then fill the factors with pieces of prime size,
major first, and leave a branch once its floor is no less than the cheapest cost so far.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from shardviz.axes.bounds import Floor
from shardviz.axes.model.mesh import all_axes
from shardviz.axes.model.problem import Assignment, Problem
from shardviz.axes.model.rule import NEED_REPLICATION, PERMUTATION
from shardviz.axes.model.subaxes import Axes, Axis, clash, lies_in, merged, ways
from shardviz.axes.steps import Choice, Step, plain_candidate
from shardviz.text import byte_size

# Counted in floors on a small mesh, not in seconds, so that every machine gives the same answer.
EFFORT = 30_000
PRICING_EFFORT = 12


class _OutOfEffortError(Exception):
    pass


def cheapest(problem: Problem, shardy: Choice) -> Choice:
    """The least traffic with the work split no less than in Shardy's choice, which wins ties."""
    search = _Search(problem, shardy.assignment)
    try:
        search.run()
        complete = True
    except _OutOfEffortError:
        complete = False
    return Choice(search.best, tuple(_steps(problem, shardy, search, complete)), complete)


class _Search:
    def __init__(self, problem: Problem, shardy: Assignment) -> None:
        self.best, self.cost = shardy, problem.moved_bytes(shardy)
        self._problem, self._shardy = problem, shardy
        self._effort = EFFORT / (1 + problem.mesh.size / 2048)
        self._floors = [Floor(problem, tensor) for tensor in range(len(problem.given))]

    def run(self) -> None:
        if not self.cost:
            return
        nothing: Assignment = ((),) * len(self._shardy)
        options = []
        # Half of the effort at most goes into listing, so that some of the list is searched.
        reserve, listed_all = self._effort / 2, True
        for cuts in self._all_cuts():
            self._spend(len(self._floors))
            options.append(([floor.bytes(cuts, nothing) for floor in self._floors], cuts))
            if self._effort < reserve:
                listed_all = False
                break
        pieces = [piece for axis in all_axes(self._problem.mesh) for piece in _prime_pieces(axis)]
        for floors, cuts in sorted(options, key=lambda option: sum(option[0])):
            if sum(floors) < self.cost:
                self._fill(cuts, nothing, floors, pieces)
        if self.cost and not listed_all:
            raise _OutOfEffortError

    def _all_cuts(self) -> Iterator[tuple[int, ...]]:
        """Each way to say how many ways every factor is cut."""
        rule, size = self._problem.rule, self._problem.mesh.size
        least = self._problem.work_ways(self._shardy)
        allowed = [self._allowed_cuts(factor) for factor in range(len(rule.names))]
        most = [math.prod(map(max, allowed[start:])) for start in range(len(allowed) + 1)]
        stack: list[tuple[tuple[int, ...], int]] = [((), 1)]
        while stack:
            cuts, parts = stack.pop()
            self._spend(0.1)
            if parts * most[len(cuts)] < least:
                continue
            if len(cuts) < len(allowed):
                fitting = (n for n in allowed[len(cuts)] if size % (parts * n) == 0)
                stack += [((*cuts, n), parts * n) for n in fitting]
            elif all(
                cuts[minor] == 1 or all(cuts[major] == rule.sizes[major] for major in majors)
                for minor, majors in rule._before.items()
            ):
                yield cuts

    def _allowed_cuts(self, factor: int) -> list[int]:
        """Even cuts, and uneven ones only where an annotation has them already."""
        rule = self._problem.rule
        if rule.kinds[factor] == NEED_REPLICATION:
            return [1]
        sizes = [ways(self._shardy[factor])]
        if rule.kinds[factor] != PERMUTATION:
            given = (ways(p.axes.get(factor, ())) for p in self._problem.projections)
            sizes += {rule.sizes[factor], *given}
        return [n for n in _divisors(self._problem.mesh.size) if any(s % n == 0 for s in sizes)]

    def _fill(
        self, cuts: Sequence[int], begun: Assignment, floors: list[int], free: list[Axis]
    ) -> None:
        unfilled = [factor for factor, axes in enumerate(begun) if ways(axes) < cuts[factor]]
        if not unfilled:
            self._price(tuple(map(merged, begun)))
            return
        factor = max(unfilled, key=lambda factor: self._urgency(factor, begun[factor]))
        room = cuts[factor] // ways(begun[factor])
        fixed = self._problem.rule.kinds[factor] == PERMUTATION
        branches: list[tuple[int, int, Assignment, list[int], Axis]] = []
        for piece in free:
            if room % piece.size == 0 and (not fixed or lies_in(piece, self._shardy[factor])):
                longer = (*begun[:factor], (*begun[factor], piece), *begun[factor + 1 :])
                raised = [
                    self._floor(floor, cuts, longer) if factor in floor.factors else old
                    for floor, old in zip(self._floors, floors, strict=True)
                ]
                branches.append((sum(raised), len(branches), longer, raised, piece))
        for least, _, longer, raised, piece in sorted(branches):
            if least < self.cost:
                self._fill(cuts, longer, raised, [one for one in free if not clash(one, piece)])

    def _urgency(self, factor: int, begun: Axes) -> int:
        """The elements whose annotation has a say on the factor's next piece."""
        depth = ways(begun)
        pairs = zip(self._problem.projections, self._problem.elements, strict=True)
        return sum([count for p, count in pairs if ways(p.axes.get(factor, ())) > depth])

    def _floor(self, floor: Floor, cuts: Sequence[int], begun: Assignment) -> int:
        self._spend(1)
        return floor.bytes(cuts, begun)

    def _price(self, assignment: Assignment) -> None:
        problem = self._problem
        self._spend(PRICING_EFFORT * len(self._floors))
        valid = problem.blocked_tensor(assignment) is None
        if valid and problem.exchanges_no_more(assignment, self._shardy):
            cost = problem.moved_bytes(assignment)
            if cost < self.cost:
                self.best, self.cost = assignment, cost

    def _spend(self, effort: float) -> None:
        self._effort -= effort
        if self._effort < 0:
            raise _OutOfEffortError


@cache
def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _prime_pieces(axis: Axis) -> list[Axis]:
    """Every sub-axis of prime size. Any other is a run of these."""
    starts = _divisors(axis.size)
    primes = [n for n in starts if len(_divisors(n)) == 2]
    return [axis.between(s, s * p) for s in starts for p in primes if axis.size % (s * p) == 0]


def _steps(problem: Problem, shardy: Choice, search: _Search, complete: bool) -> Iterator[Step]:
    scope = "of all" if complete else "found before the search was cut short, among"
    field = f"{scope} assignments that split the work at least as many ways as Shardy's"
    if search.best == shardy.assignment:
        yield from shardy.steps
        yield Step("search", None, (), "moved bytes", f"this moves the least {field}")
        return
    was = byte_size(problem.moved_bytes(shardy.assignment))
    reason = f"the least traffic {field} is {byte_size(search.cost)}, against Shardy's {was}"
    yield Step("search", None, (), "moved bytes", reason)
    for factor, (axes, theirs) in enumerate(zip(search.best, shardy.assignment, strict=True)):
        if axes or theirs:
            name = problem.rule.names[factor]
            lists = dict.fromkeys([axes, theirs])
            rivals = tuple(plain_candidate(name, one, problem.weight(factor, one)) for one in lists)
            why = "as in Shardy's choice" if axes == theirs else "that is cheaper than Shardy's"
            yield Step("search", name, axes, "moved bytes", why, rivals)
