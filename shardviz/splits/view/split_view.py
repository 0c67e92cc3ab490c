"""The view of a split analysis."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from shardviz.display import Block, Choice, Control, Entry, Slider, State, View
from shardviz.splits.model.rule import METHODS
from shardviz.splits.report import SplitReport
from shardviz.splits.view import panels, thresholds, verdicts
from shardviz.splits.view.panels import GraphDrawing
from shardviz.splits.view.sample import NodeSample

MOST_HELD_OUT = 0.5  # where a fraction's slider ends


class SplitView(View[SplitReport]):
    title = "Splits"

    def __init__(self, report: SplitReport) -> None:
        super().__init__(report)
        self._samples: dict[str, NodeSample] = {}
        self._focused: dict[tuple[str, Any], SplitView] = {}  # the latest look-up

    def controls(self, state: State) -> Sequence[Control]:
        facts = self.report.facts
        methods = {one: one for one in METHODS if one != "stable" or not facts.own_hash}
        controls: list[Control] = [Choice("method", "method", facts.method, methods, reruns=True)]
        for name, fraction in (("val", facts.val), ("test", facts.test)):
            most = max(MOST_HELD_OUT, fraction)
            controls.append(Slider(name, f"{name} fraction", fraction, 0, most, 0.01, reruns=True))
        if len(self._types) > 1:
            options = {name: name for name in self._types}
            controls.append(Choice("type", "node type", self._types[0], options))
        return [*controls, Entry("node", "look up a node", "", placeholder="id, then Enter")]

    def changes(self, edits: Mapping[str, Any]) -> Mapping[str, Any]:
        """On leaving "sorted", stay with the nodes that leaked, so that the fix can be seen."""
        if edits.get("method") == "sorted":
            return {**edits, "focus": None}
        if "method" in edits and self.report.conflict_count:
            seeds = self.report.facts.seeds
            focus = {name: [node for kind, node in seeds if kind == name] for name, _ in seeds}
            return {**edits, "focus": focus}
        return edits

    def blocks(self, state: State) -> Sequence[Block]:
        if not self._types:
            return []
        sample, rank = self._sample(state.get("type", self._types[0])), state["rank"]
        node = sample.parsed(text) if (text := state.get("node", "").strip()) else None
        around = self if node is None else self._around(sample.type, node)
        found = [] if node is None else [verdicts.looked_up(around._sample(sample.type), node)]
        return [
            *found,
            verdicts.story(sample),
            *thresholds.panels(sample, rank),
            *verdicts.table(sample),
            panels.rank_sizes(sample.counts, rank, sample.noun),
            *around._graph.panels(rank, None if node is None else (sample.type, str(node))),
            *panels.classes(self.report.frames, sample.type),
        ]

    def card(self) -> Sequence[Block]:
        if not self._types:
            return []
        sample = self._sample(self._types[0])
        counts = panels.rank_sizes(sample.counts, None, sample.noun, height=170)
        if not sample.about.shared:
            return [counts]
        return [*thresholds.on_card(sample), *verdicts.table(sample, most=3), counts]

    def rank_page(self, rank: int) -> Sequence[Block]:
        return [panels.one_rank(self.report.counts, rank), verdicts.of_rank(self.report, rank)]

    def notable_ranks(self) -> Sequence[int]:
        conflicts = self.report.counts.groupby("rank")["conflicts"].sum()
        return conflicts[conflicts > 0].nlargest(16).index.tolist()

    @cached_property
    def _types(self) -> list[str]:
        """The types that have nodes, the most leaky first."""
        types = self.report.facts.types
        filled = [name for name, about in types.items() if about.nodes]
        return sorted(filled, key=lambda name: -types[name].conflicts)

    @cached_property
    def _graph(self) -> GraphDrawing:
        return GraphDrawing(self.report)

    def _sample(self, node_type: str) -> NodeSample:
        if node_type not in self._samples:
            self._samples[node_type] = NodeSample(self.report, node_type)
        return self._samples[node_type]

    def _around(self, node_type: str, node: Any) -> "SplitView":
        """A view that describes and draws the node, if ranks can be asked for one."""
        is_drawn = (node_type, str(node)) in self._graph.places or not self._graph.places
        is_known = node in self._sample(node_type).claims
        if (is_drawn and is_known) or not self.report._can_ask_ranks:
            return self
        if (node_type, node) not in self._focused:
            focused = self.report.rerun(focus={node_type: [node]})
            self._focused = {(node_type, node): SplitView(focused)}
        return self._focused[node_type, node]
