"""The view of a hang."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shardviz.display import (
    Axis,
    Block,
    Boxes,
    Choice,
    Control,
    Mark,
    Panel,
    Pick,
    Points,
    Section,
    State,
    View,
    markup,
    palette,
)
from shardviz.display.charts import name_axis
from shardviz.jobs.model.names import short_label, some_ranks
from shardviz.jobs.report import HangReport
from shardviz.jobs.view.wait_graph import CAUSE_WORDS, AlikeRanks, folded, wait_panel

MOST_GROUPS = 60  # in the menu, beside the chosen rank's
MOST_STANDINGS = 10
_CHIPS = {"culprit": palette.ALERT, "suspect": palette.ORANGE}


class HangView(View[HangReport]):
    title = "Hang"

    def controls(self, state: State) -> Sequence[Control]:
        if not self._groups:
            return ()
        own = self._of_rank(state["rank"])["group"]
        names = [*self._groups[:MOST_GROUPS], *own, state.get("group", self._groups[0])]
        options = {short_label(name): name for name in names}
        return [Choice("group", "group", self._groups[0], options)]

    def blocks(self, state: State) -> Sequence[Block]:
        blocks: list[Block] = [wait_panel(self._boxes, state["rank"])] if self._boxes else []
        if self._groups:
            blocks.append(self._group(state.get("group", self._groups[0])))
        return [*blocks, *self.rank_page(state["rank"])]

    def card(self) -> Sequence[Block]:
        if not self._boxes:
            return [self._group_table()] if self._groups else []
        has_lines = any(box.where for box in self._boxes)
        rows = [
            [
                markup.join(
                    [
                        markup.styled("span", "white-space:nowrap", some_ranks(box.ranks, 26)),
                        *([markup.chip(box.cause, _CHIPS[box.state])] if box.cause else []),
                    ]
                ),
                box.op,
                box.group,
                *[box.where] * has_lines,
                some_ranks(box.waits_for, 30) if box.waits_for else None,
            ]
            for box in self._boxes
        ]
        header = ["who", "op", "group", *["line"] * has_lines, "waits for"]
        return [Section("Who waits for whom", markup.table(header, rows), wide=True)]

    def rank_page(self, rank: int) -> Sequence[Block]:
        own = self.report.ranks.iloc[rank]
        parts: list[object] = []
        if own["cause"]:
            parts.append(markup.chip(CAUSE_WORDS[own["cause"]], _CHIPS[own["state"]]))
        op = f"{own['op']} #{own['sequence']} of {own['group']}"
        op += f", at {own['where']}" if own["where"] else ""
        if pd.isna(own["unfinished"]):
            parts.append("It left no readable dump.")
        elif own["unfinished"]:
            parts.append(f"Its oldest unfinished op, of {own['unfinished']:,}, is {op}.")
            awaited = set(self.report.waits["waits_for"].iloc[own["wait"]]) - {rank}
            parts += [f"It waits for {some_ranks(awaited)}."] * bool(awaited)
        else:
            parts.append("It has nothing unfinished." + f" Its last op was {op}." * bool(own["op"]))
        body = markup.paragraph(markup.join(parts))
        groups = self._of_rank(rank).dropna()
        if len(groups):
            order = (groups["completed"] - groups["issued"]).sort_values(kind="stable").index
            body += markup.frame_table(groups.loc[order, ["group", "completed", "issued"]], most=6)
        return [Section(f"Where rank {rank} stands", body, wide=True)]

    def notable_ranks(self) -> Sequence[int]:
        return [*self.report.culprits[:32], *(box.ranks[0] for box in self._boxes)]

    @cached_property
    def _boxes(self) -> list[AlikeRanks]:
        return folded(self.report.ranks, self.report.waits)

    @cached_property
    def _groups(self) -> list[str]:
        """Those of the causes first, then those in which ranks wait."""
        known = self.report.standings.dropna()["group"].unique().tolist()
        first = [*self.report.causes["group"], *self.report.waits["group"]]
        usable = set(known)
        return [name for name in dict.fromkeys([*first, *known]) if name in usable]

    def _of_rank(self, rank: int) -> pd.DataFrame:
        standings = self.report.standings
        return standings[(standings["rank"] == rank) & standings["issued"].notna()]

    def _group_table(self) -> Section:
        groups = self.report.standings.dropna().groupby("group", sort=False)
        counts = groups.agg(dumps=("rank", "size"), completed=("completed", "min"))
        return Section("Collectives by group", markup.frame_table(counts.reset_index(), most=6))

    def _group(self, name: str) -> Panel:
        standings = self.report.standings
        members = standings[standings["group"] == name]
        known = members.dropna()
        known = known.assign(innocent=~known["rank"].isin(self.report.culprits))
        alike = known.groupby(["innocent", "completed", "issued"])["rank"].agg(list)
        shown = alike.head(MOST_STANDINGS)
        innocent, completed, issued = np.array(shown.index.tolist(), int).T
        labels = [some_ranks(ranks, 26) for ranks in shown]
        first = max(completed.min() - max(2, (issued.max() - completed.min()) // 4), 0)
        y = np.arange(len(shown))
        said = [
            f"completed #{done}" + f", issued #{last}" * int(last > done)
            for done, last in zip(completed, issued, strict=True)
        ]
        common: dict[str, Any] = {
            "hover": [f"{label}\n{words}" for label, words in zip(labels, said, strict=True)],
            "pick": Pick("rank", [ranks[0] for ranks in shown]),
        }
        low, high = y - 0.32, y + 0.32
        marks: list[Mark] = [
            Boxes(np.full(len(y), first), completed, low, high, name="completed", **common),
            Boxes(
                *(completed, issued, low, high),
                name="issued, unfinished",
                colour=palette.ORANGE,
                pattern="/",
                **common,
            ),
        ]
        span = max(issued.max() - first, 1)
        if not innocent.all():
            at = innocent == 0
            ends = issued[at] + span / 50
            marks.append(
                Points(ends, y[at], name="culprit", colour=palette.ALERT, symbol="x", size=11)
            )
        note = ""
        if len(alike) > len(shown):
            note = f"The first {len(shown)} of {len(alike):,} different standings. "
        if len(known) < len(members):
            note += f"The dumps do not tell where {len(members) - len(known):,} members stand."
        step = -(-span // 8)
        ticks = {float(at): f"#{at}" for at in range(first + step, issued.max() + 1, step)}
        x = Axis("collective", range=(first, first + span * 1.05), ticks=ticks)
        title = f"Where each rank stands in {name}"
        height = 84 + 28 * len(shown)
        return Panel(title, marks, x=x, y=name_axis(labels), height=height, wide=True, note=note)
