"""The view of a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardviz.axes.model.rule import tensor_names
from shardviz.axes.plan import Plan
from shardviz.axes.strategies import STRATEGIES
from shardviz.axes.view import parts, reasons
from shardviz.display import Block, Choice, Control, Slider, State, View


class PlanView(View[Plan]):
    title = "Axes"

    def __init__(self, report: Plan) -> None:
        super().__init__(report)
        problem, moves = report._problem, report._moves
        given = zip(problem.shapes, problem.given, strict=True)
        self._tensors = dict(zip(tensor_names(report.rule), given, strict=True))
        self._costliest = max(moves, key=lambda name: moves[name].moved_bytes)
        self._grid = reasons.grid(report)
        self._traffic = parts.Traffic(report)

    def controls(self, state: State) -> Sequence[Control]:
        plan = self.report
        move = plan._moves[state.get("tensor", self._costliest)]
        strategies = {name: name for name in STRATEGIES}
        return [
            *parts.entries(plan.mesh, self._tensors),
            Choice("strategy", "strategy", plan.strategy, strategies, reruns=True),
            Slider("step", "step", 1, 1, len(plan.steps)),
            Choice("tensor", "tiles of", self._costliest, {name: name for name in plan._moves}),
            *parts.dim_controls(state, move.source, move.target),
        ]

    def changes(self, edits: Mapping[str, Any]) -> Mapping[str, Any]:
        mesh, given = parts.edited(self.report.mesh, self._tensors, edits)
        count = len(self.report.rule.operands)
        strategy = edits.get("strategy", self.report.strategy)
        return {
            "mesh": mesh,
            "operands": given[:count],
            "results": given[count:],
            "strategy": strategy,
        }

    def blocks(self, state: State) -> Sequence[Block]:
        plan, step, tensor = self.report, state["step"] - 1, state["tensor"]
        return [
            self._grid,
            reasons.sentences(plan, step),
            reasons.candidates(plan, step),
            *parts.before_and_after(tensor, plan._moves[tensor], state),
            self._traffic.block(state["rank"]),
            reasons.strategies(plan),
        ]

    def card(self) -> Sequence[Block]:
        return [self._grid, reasons.sentences(self.report)]

    def rank_page(self, rank: int) -> Sequence[Block]:
        moves, name = self.report._moves, self._costliest
        panels = parts.before_and_after(name, moves[name], {"rank": rank})
        return [*parts.tiles_of_rank(self.report.mesh, moves, rank), *panels]

    def notable_ranks(self) -> Sequence[int]:
        return parts.busiest(self.report)
