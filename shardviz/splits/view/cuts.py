"""Each rank's nodes along the hash line, and where the rank cuts it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardviz.display import (
    Axis,
    Band,
    Bars,
    Boxes,
    Lines,
    Mark,
    Panel,
    Pick,
    Points,
    palette,
    shorten,
)
from shardviz.display.charts import name_axis
from shardviz.splits.rule import SPLITS
from shardviz.splits.view.sample import Sample
from shardviz.splits.view.verdicts import COLOURS, hover

MOST_ROWS = 12
MOST_CARD_ROWS = 8
MOST_CLOSE_NODES = 32
MOST_LINE_NODES = 200
POSITION = "a node's hash, a fixed scramble of its id, as a share of the range"


def _rows(sample: Sample, rank: int | None, most: int) -> list[int]:
    """The ranks to draw: the chosen one, those that cut first and last, then others with nodes."""
    holders = sample.holders
    cuts = np.nan_to_num(sample.cuts[holders])
    extremes = holders[[*cuts.argmin(axis=0), *cuts.argmax(axis=0)]].tolist()
    disputing = [claim.rank for node in sample.examples[:1] for claim in sample.claims[node]]
    wanted = [*([] if rank is None else [rank]), *extremes, *disputing, *holders[:most].tolist()]
    return sorted(list(dict.fromkeys(wanted))[:most])


def _left_out(sample: Sample, rows: Sequence[int]) -> str:
    ranks = sample.report.origin.ranks
    if len(rows) == ranks:
        return ""
    return f" Showing {len(rows)} of {ranks:,} ranks, with those that cut first and last."


def _stretches(sample: Sample, rows: Sequence[int], low: float, high: float) -> np.ndarray:
    """By row, where each split's stretch begins and where the last ends. NaN without cuts."""
    cuts = sample.cuts[rows].clip(low, high)
    edges = np.column_stack([np.full(len(rows), low), cuts, np.full(len(rows), high)])
    return np.where(np.isnan(cuts[:, :1]), np.nan, edges)


def _strips(sample: Sample, rows: Sequence[int], low: float, high: float) -> list[Mark]:
    edges, at = _stretches(sample, rows, low, high), np.arange(len(rows))
    marks: list[Mark] = []
    for index, split in enumerate(SPLITS):
        has = edges[:, index] < edges[:, index + 1]
        if has.any():
            sides = edges[has, index], edges[has, index + 1], at[has] - 0.4, at[has] + 0.4
            pick = Pick("rank", np.array(rows)[has])
            marks.append(Boxes(*sides, colour=COLOURS[split], shade=0.16, pick=pick))
    row, which = np.nonzero((edges[:, 1:3] > low) & (edges[:, 1:3] < high))
    x = np.repeat(edges[row, which + 1], 3)
    y = (row[:, None] + [-0.5, 0.5, np.nan]).ravel()
    return [*marks, Lines(x, y, name="cut", colour=palette.INK)] if len(row) else marks


def _dots(sample: Sample, rows: Sequence[int], nodes: Sequence[Any], close: bool) -> list[Mark]:
    """A dot for each rank that holds a node. Up close, a line joins the dots of a leak."""
    row_of = {rank: row for row, rank in enumerate(rows)}
    dots: dict[str, list[tuple[Any, ...]]] = {split: [] for split in SPLITS}
    joins: list[tuple[float, float]] = []
    for node in nodes:
        shown = [claim for claim in sample.claims[node] if claim.rank in row_of]
        words = hover(sample.noun, node, sample.claims[node]) if shown else ""
        for rank, split, place in shown:
            dots[split].append((place, row_of[rank], words, str(node)))
        if close and len({claim.split for claim in shown}) > 1:
            joins += [*((claim.place, row_of[claim.rank]) for claim in shown), (np.nan, np.nan)]
    marks: list[Mark] = []
    if joins:
        x, y = np.array(joins).T
        marks.append(Lines(x, y, name="one node in two splits", colour=palette.ALERT, width=1.6))
    for split, found in dots.items():
        if found:
            x, y, texts, names = zip(*found, strict=True)
            look: dict[str, Any] = {"size": 8} if close else {"size": 4.5, "opacity": 0.8}
            pick = Pick("node", names)
            marks.append(
                Points(x, y, name=split, colour=COLOURS[split], hover=texts, pick=pick, **look)
            )
    return marks


def _example(sample: Sample, rows: Sequence[int], low: float, high: float) -> list[Mark]:
    """Ring and name the node that the opening sentence speaks of."""
    for node in sample.examples[:1]:
        claims = sample.claims[node]
        x, y = claims[0].place, [rows.index(one.rank) for one in claims if one.rank in rows]
        if y and low <= x <= high:
            rings = Points([x] * len(y), y, colour=palette.INK, symbol="circle-open", size=16)
            name = [f"{sample.noun} {shorten(str(node), 16)}"]
            return [rings, Points([x], [-0.85], size=0, text=name, text_position="middle center")]
    return []


def _panel(
    title: str, marks: list[Mark], rows: list[int], rank: int, x: Axis, close: bool, **options: Any
) -> Panel:
    step, headroom = (32 if len(rows) <= 6 else 20, 0.7) if close else (17, 0)
    if len(rows) > 1:
        marks.append(Band(y=(rows.index(rank) - 0.5, rows.index(rank) + 0.5)))
    y = name_axis([f"rank {one}" for one in rows])
    y = replace(y, range=(-0.5 - headroom, len(rows) - 0.5))
    return Panel(
        title, marks, x=x, y=y, height=58 + round(step * (len(rows) + headroom)), **options
    )


def _boundaries(sample: Sample) -> list[tuple[str, int, float, float]]:
    """For each cut that some rank makes: its two sides in words, its index, and its window."""
    facts, found = sample.report._facts, []
    for index, window in enumerate(sample.windows):
        if window and (index or facts["val"]):
            before = SPLITS[index if facts["val"] else 0]
            margin = max(window[1] - window[0], 1e-12) * 0.03
            found.append(
                (
                    f"{before} from {SPLITS[index + 1]}",
                    index,
                    window[0] - margin,
                    window[1] + margin,
                )
            )
    return found


def close_ups(sample: Sample, rank: int) -> list[Panel]:
    rows, panels, boundaries = _rows(sample, rank, MOST_ROWS), [], _boundaries(sample)
    for sides, index, low, high in boundaries:
        nodes = sample.between(low, high, MOST_CLOSE_NODES)
        marks = _strips(sample, rows, low, high) + _dots(sample, rows, nodes, close=True)
        marks += _example(sample, rows, low, high)
        note = f"A column of dots is one node. {_verdict(sample, index)}"
        x = Axis("hash", range=(low, high), unit="percent", grid=False)
        title, wide = f"Where each rank cuts {sides}", len(boundaries) == 1
        panels.append(_panel(title, marks, rows, rank, x, close=True, note=note, wide=wide))
    return panels


def _verdict(sample: Sample, index: int) -> str:
    if len(sample.holders) == 1:
        return "Only one rank has nodes."
    if len(np.unique(sample.cuts[sample.holders, index])) == 1:
        return "The cuts line up, so no node can fall between them."
    return "The cuts differ, so nodes between them can be in both splits."


def whole_line(sample: Sample, rank: int) -> Panel:
    rows, nodes = _rows(sample, rank, MOST_ROWS), sample.between(0, 1, MOST_LINE_NODES)
    marks = _strips(sample, rows, -0.01, 1.01) + _dots(sample, rows, nodes, close=False)
    note = f"{len(nodes):,} of {sample.about['nodes']:,} {sample.noun}s.{_left_out(sample, rows)}"
    if boundaries := _boundaries(sample):
        low, high = np.array([boundary[2:] for boundary in boundaries]).T
        top, foot = np.full_like(low, -0.5), np.full_like(low, len(rows) - 0.5)
        frames = Boxes(
            low, high, top, foot, name="enlarged below", filled=False, outline=palette.MUTED
        )
        marks.insert(0, frames)
    x = Axis(POSITION, range=(-0.01, 1.01), unit="percent", grid=False)
    return _panel(
        "The whole hash line",
        marks,
        rows,
        rank,
        x,
        close=False,
        note=note,
        wide=True,
    )


def on_card(sample: Sample) -> list[Panel]:
    """The first close-up as plain bars, whose edge is ragged or straight."""
    rows = _rows(sample, None, MOST_CARD_ROWS)
    for sides, index, low, high in _boundaries(sample):
        widths = np.nan_to_num(np.diff(_stretches(sample, rows, low, high))) / (high - low)
        digits = int(np.clip(np.ceil(-np.log10(high - low)), 1, 8))
        cuts = sample.cuts[rows, index]
        text = [f"cuts at {cut:.{digits}%}" if np.isfinite(cut) else "no cut" for cut in cuts]
        marks = [
            Bars(
                range(len(rows)),
                width,
                name=split,
                colour=COLOURS[split],
                horizontal=True,
                text=text,
            )
            for split, width in zip(SPLITS, widths.T, strict=True)
            if width.any()
        ]
        stretch = (
            f"Nodes in hash order, from {max(low, 0):.{digits}%} to {min(high, 1):.{digits}%}."
        )
        note = f"{stretch} {_verdict(sample, index)}{_left_out(sample, rows)}"
        y = name_axis([f"rank {one}" for one in rows])
        return [Panel(f"Where each rank cuts {sides}", marks, y=y, note=note)]
    return []
