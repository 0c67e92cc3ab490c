"""The graph, coloured by split; and sizes by rank and by class, which an audit draws too."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shardviz.display import (
    Axis,
    Bars,
    Mark,
    Panel,
    Pick,
    Points,
    Section,
    markup,
    palette,
    rank_bars,
)
from shardviz.display.charts import name_axis
from shardviz.splits.report import SplitReport
from shardviz.splits.report.findings import noun
from shardviz.splits.view import graph
from shardviz.splits.view.graph import MOST_NAMED, Node
from shardviz.splits.view.sample import Claim, is_leak
from shardviz.splits.view.verdicts import COLOURS, colours, hover
from shardviz.text import counted, shorten

NO_SPLIT = "no split"

MOST_CLASSES = 12
MOST_SERIES = 7


class GraphDrawing:
    def __init__(self, report: SplitReport) -> None:
        self._facts = report.facts
        self._members = report.members
        self._seeds = [(name, str(node)) for name, node in report.facts.seeds]
        self._edges = [
            ((a, b), (c, d)) for a, b, c, d in report.frames["edges"].to_numpy().tolist()
        ]

    @cached_property
    def places(self) -> dict[Node, np.ndarray]:
        return graph.laid_out(self._edges, self._seeds)

    @cached_property
    def _claims(self) -> dict[Node, list[Claim]]:
        claims: dict[Node, list[Claim]] = {node: [] for node in self.places}
        rows = self._members.astype({"node": str})
        rows = rows[rows["node"].isin([node for _, node in claims])]
        for name, node, rank, split in rows[["type", "node", "rank", "split"]].to_numpy().tolist():
            claims.get((name, node), []).append(Claim(rank, split, 0))
        return claims

    def panels(self, rank: int, asked: Node | None) -> list[Panel]:
        if not self.places:
            return []
        marks: list[Mark] = [graph.edge_lines(self.places, self._edges)]
        marks += self._dots(rank)
        leaks = [node for node, claims in self._claims.items() if is_leak(claims)]
        if leaks:
            ring = {"symbol": "circle-open", "size": 21}
            marks.append(self._points(leaks, name="in two splits", colour=palette.ALERT, **ring))
        named = list(self.places) if len(self.places) <= MOST_NAMED else self._seeds
        if asked is not None and asked in self.places:
            named = [asked] if named is self._seeds else named
            marks.append(self._points([asked], colour=palette.INK, symbol="square-open", size=26))
        return [graph.panel(self._is_whole, self.places, marks, named, self._note(rank))]

    def _dots(self, rank: int) -> list[Points]:
        """A node has the split that the chosen rank gives it, or else another rank's, faded."""
        groups: dict[tuple[str, bool], list[Node]] = {
            (split, is_own): [] for split in (*COLOURS, NO_SPLIT) for is_own in (True, False)
        }
        for node, claims in self._claims.items():
            own = [claim for claim in claims if claim.rank == rank]
            groups[(own or claims)[0].split if claims else NO_SPLIT, bool(own)].append(node)
        return [
            self._points(
                nodes,
                name=split,
                colour=COLOURS.get(split, palette.MUTED),
                size=10 if is_own else 7,
                opacity=1 if is_own else 0.45,
                hover=[hover(noun(node[0]), node[1], self._claims[node]) for node in nodes],
                pick=Pick("node", [node for _, node in nodes]) if self._has_one_type else None,
            )
            for (split, is_own), nodes in groups.items()
            if nodes
        ]

    def _points(self, nodes: list[Node], **look: Any) -> Points:
        x, y = np.array([self.places[node] for node in nodes]).T
        return Points(x, y, **look)

    @cached_property
    def _has_one_type(self) -> bool:
        return len({name for name, _ in self.places}) == 1

    @property
    def _is_whole(self) -> bool:
        return self._facts.has_all_edges and self._facts.kept_edges == len(self._edges)

    def _note(self, rank: int) -> str:
        size = f"{counted(len(self.places), 'node')} and {counted(len(self._edges), 'edge')}"
        if not self._is_whole:
            first = "" if self._facts.has_all_edges else ", each rank's first"
            size += f" of {self._facts.kept_edges:,}{first}"
        return f"{size}. Solid nodes are on rank {rank}. An edge between two splits is no leak."


def rank_sizes(
    counts: Mapping[str, np.ndarray], rank: int | None, noun: str, height: int = 230
) -> Panel:
    names = list(counts)
    series = {name: counts[name] for name in names[:MOST_SERIES]}
    if rest := names[MOST_SERIES:]:
        series[f"{len(rest)} more"] = np.sum([counts[name] for name in rest], axis=0)
    title = f"{noun[0].upper()}{noun[1:]}s on each rank"
    panel = rank_bars(title, series, rank=rank, colours=colours(series), mean=False, wide=False)
    return replace(panel, height=height)


def one_rank(counts: pd.DataFrame, rank: int) -> Section:
    own = counts[counts["rank"] == rank].drop(columns="rank")
    return Section(f"Counts on rank {rank}", markup.frame_table(own))


def classes(frames: Mapping[str, pd.DataFrame], node_type: str) -> list[Panel]:
    """Each class's nodes by split; those that a split lacks come first."""
    rows = frames["classes"][frames["classes"]["type"] == node_type]
    if rows.empty:
        return []
    splits = rows["split"].unique().tolist()
    counts = rows["nodes"].to_numpy().reshape(-1, len(splits))
    totals, lacks = counts.sum(axis=1), (counts == 0) & counts.any(axis=0)
    sizes = frames.get("class_totals")  # which the first format lacks
    nodes = totals if sizes is None else sizes["nodes"][sizes["type"] == node_type].to_numpy()
    shown = np.lexsort((-totals, ~lacks.any(axis=1)))[:MOST_CLASSES]
    labels = [str(label) for label in rows["label"].iloc[shown * len(splits)]]
    text = [
        f"✕ none in {shorten(splits[lacks[row].argmax()], 12)}"
        if lacks[row].any()
        else f"{nodes[row]:,}"
        for row in shown
    ]
    marks = [
        Bars(
            range(len(shown)),
            counts[shown, index] / totals[shown],
            name=split,
            colour=colour,
            width=0.7,
            horizontal=True,
            text=text if index == len(splits) - 1 else None,
            hover=[
                f"class {shorten(label)}\n{count:,} in {shorten(split)}"
                for label, count in zip(labels, counts[shown, index], strict=True)
            ],
        )
        for index, (split, colour) in enumerate(colours(splits).items())
    ]
    note = f"Shares of each class, then {'their sum' if sizes is None else 'its distinct nodes'}."
    if sizes is None or (nodes != totals).any():
        note += " A node in two splits has a share in both."
    if len(totals) > len(shown):
        note += (
            f" Showing {len(shown)} of {len(totals):,}: any that a split lacks, then the largest."
        )
    x, y = Axis(unit="percent", range=(0, 1.08)), name_axis(labels)
    return [Panel("Classes in each split", marks, x=x, y=y, height=56 + 24 * len(shown), note=note)]
