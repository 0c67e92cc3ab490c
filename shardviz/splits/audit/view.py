"""The view of an audit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd
from markupsafe import Markup

from shardviz.display import (
    Block,
    Choice,
    Control,
    Section,
    State,
    View,
    markup,
    palette,
    ranked_bars,
)
from shardviz.splits.audit.model import AuditCheck
from shardviz.splits.audit.report import AuditReport
from shardviz.splits.audit.report.findings import item_name
from shardviz.splits.view import panels
from shardviz.splits.view.verdicts import colours, sides
from shardviz.text import shorten

TITLES: dict[AuditCheck, str] = {
    "conflicts": "In more than one split",
    "exposed": "Held out, yet in edge_index",
    "false_negatives": "Negatives that are real edges",
    "unassigned": "In no split",
}


class AuditView(View[AuditReport]):
    title = "Audit"

    def controls(self, state: State) -> Sequence[Control]:
        facts = self.report.facts
        controls: list[Control] = []
        if facts.item == "edge":
            options = {"directed": False, "undirected": True}
            controls.append(Choice("undirected", "graph", facts.undirected, options, reruns=True))
        if len(self._types) > 1:
            label = f"{facts.item} type"
            controls.append(
                Choice("type", label, self._types[0], {one: one for one in self._types})
            )
        return controls

    def blocks(self, state: State) -> Sequence[Block]:
        name = state.get("type", self._types[0])
        return [
            *self._overlaps(name),
            *self._offenders(name, most=6),
            *self._sizes(name, state["rank"]),
            *panels.classes(self.report.frames, name),
        ]

    def card(self) -> Sequence[Block]:
        name = self._types[0]
        return [*self._overlaps(name), *self._offenders(name, most=3)] or self._sizes(name, None)

    def rank_page(self, rank: int) -> Sequence[Block]:
        return [panels.one_rank(self.report.counts, rank)]

    @cached_property
    def _types(self) -> list[str]:
        """The most faulty first."""
        types = self.report.facts.types
        return sorted(types, key=lambda name: -sum(types[name].found.values()))

    def _of_type(self, frame: str, name: str) -> pd.DataFrame:
        rows = self.report.frames[frame]
        return rows[rows["type"] == name]

    def _sizes(self, name: str, rank: int | None) -> list[Block]:
        rows, facts = self._of_type("counts", name), self.report.facts
        counts = {one: rows["items"][rows["split"] == one].to_numpy() for one in facts.splits}
        if not counts:
            return []
        note = "" if facts.is_divided else "Distributed in slices; a PerRank sets who has what."
        return [replace(panels.rank_sizes(counts, rank, facts.item), note=note)]

    def _overlaps(self, name: str) -> list[Block]:
        rows = self._of_type("overlaps", name)
        labels = [" and ".join(map(shorten, splits)) for splits in rows["splits"]]
        title = f"{self.report.facts.item.capitalize()}s that splits have in common"
        return (
            [ranked_bars(title, labels, rows["items"].to_numpy(), colour=palette.ALERT)]
            if labels
            else []
        )

    def _offenders(self, name: str, most: int) -> list[Block]:
        sections: list[Block] = []
        for check, title in TITLES.items():
            if total := self.report.facts.types[name].found.get(check, 0):
                records = self._of_type(check, name).head(most).to_dict("records")
                rows = [[item_name(row), self._where(row)] for row in records]
                note = f"{len(rows)} of {total:,}; see report.{check}."
                sections.append(Section(title, markup.table([], rows), note=note))
        return sections

    def _where(self, row: dict) -> Markup:
        splits = [split or "negatives" for split in row.get("splits", ())]
        hues = colours([*self.report.facts.splits, *splits])
        if self.report.facts.is_divided and splits:
            where = sides(row["ranks"], splits, hues)
        else:
            where = markup.join(
                markup.chip(shorten(one), hues[one]) for one in hues if one in splits
            )
        return (
            markup.join([where, markup.faint("(one has the reverse)")])
            if row.get("reversed")
            else where
        )
