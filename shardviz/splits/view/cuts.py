"""Each rank's nodes along the hash line, and where the rank cuts it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardviz.display import Axis, Band, Bars, Boxes, Lines, Mark, Panel, Pick, Points, palette
from shardviz.display.charts import name_axis
from shardviz.splits.rule import SPLITS
from shardviz.splits.view.sample import Sample
from shardviz.splits.view.verdicts import COLOURS, hover
from shardviz.text import counted, shorten

MOST_ROWS = 12
MOST_CARD_ROWS = 8
MOST_CLOSE_NODES = 36
MOST_LINE_NODES = 200
POSITION = "a node's hash, a fixed scramble of its id, as a share of the range"
TITLE = "Where each rank cuts"
LEAST_HEIGHT = 110


class Stretch(NamedTuple):
    title: str
    low: float
    high: float
    cuts: list[int]  # those that it is about: 0 starts val, and 1 starts test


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
    return f" Of {ranks:,} ranks, {len(rows)} are drawn, with those that cut first and last."


def _borders(sample: Sample, rows: Sequence[int], low: float, high: float) -> np.ndarray:
    """By row, where each split begins and where the last ends. NaN without cuts."""
    cuts = sample.cuts[rows].clip(low, high)
    edges = np.column_stack([np.full(len(rows), low), cuts, np.full(len(rows), high)])
    return np.where(np.isnan(cuts[:, :1]), np.nan, edges)


def _strips(sample: Sample, rows: Sequence[int], low: float, high: float) -> list[Mark]:
    edges, at = _borders(sample, rows, low, high), np.arange(len(rows))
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
            side = ("right", "center", "center", "center", "left")[
                round(4 * (x - low) / (high - low))
            ]
            text = [f"node {shorten(str(node), 20)}"]
            return [
                rings,
                Points([x], [-0.85], opacity=0, text=text, text_position=f"middle {side}"),
            ]
    return []


def _panel(sample: Sample, rank: int, stretch: Stretch, *, close: bool, **options: Any) -> Panel:
    rows, low, high = _rows(sample, rank, MOST_ROWS), stretch.low, stretch.high
    nodes = sample.between(rows, low, high, MOST_CLOSE_NODES if close else MOST_LINE_NODES)
    marks = _strips(sample, rows, low, high) + _dots(sample, rows, nodes, close)
    if len(rows) > 1:
        marks.append(Band(y=(rows.index(rank) - 0.5, rows.index(rank) + 0.5)))
    note = f"A column of dots is one node. {_verdict(sample, stretch)}" if close else ""
    is_whole = high - low >= 1
    if is_whole:
        drawn = f"{len(nodes):,} of {counted(sample.about['nodes'], sample.noun)}"
        note = f"{note} Showing {drawn}.{_left_out(sample, rows)}".strip()
    step, headroom = (32 if len(rows) <= 6 else 20, 0.7) if close else (17, 0)
    return Panel(
        stretch.title,
        marks + _example(sample, rows, low, high) * close,
        x=Axis(POSITION if is_whole else "hash", range=(low, high), unit="percent", grid=False),
        y=replace(_rank_axis(rows), range=(-0.5 - headroom, len(rows) - 0.5)),
        height=max(LEAST_HEIGHT, 58 + round(step * (len(rows) + headroom))),
        note=note,
        **options,
    )


def _rank_axis(rows: Sequence[int]) -> Axis:
    return name_axis([f"rank {one}" for one in rows])


def _around_cuts(sample: Sample) -> list[Stretch]:
    """A stretch for each cut that some rank makes."""
    has_val, found = sample.report._facts["val"] > 0, []
    for index, window in enumerate(sample.windows):
        if window and (index or has_val):
            title = f"{TITLE} {SPLITS[index if has_val else 0]} from {SPLITS[index + 1]}"
            margin = max(window[1] - window[0], 1e-12) * 0.03
            found.append(Stretch(title, window[0] - margin, window[1] + margin, [index]))
    return found


def _verdict(sample: Sample, stretch: Stretch) -> str:
    cuts = sample.cuts[sample.holders][:, stretch.cuts]
    if len(cuts) == 1:
        return "Only one rank has nodes."
    if np.isnan(cuts).any():
        return "Negative hashes have no cuts to draw."
    if (cuts == cuts[0]).all():
        return "The cuts line up, so no node can fall between them."
    return "The cuts differ, so nodes between them can be in both splits."


def panels(sample: Sample, rank: int) -> list[Panel]:
    """The whole line and a close-up of each cut, or fewer where they would show the same."""
    near = _around_cuts(sample)
    if len(near) == 2 and near[0].high > near[1].low:
        ends = [end for stretch in near for end in (stretch.low, stretch.high)]
        near = [Stretch(f"{TITLE} its nodes", min(ends), max(ends), [0, 1])]
    whole = Stretch("The whole hash line", -0.02, 1.02, [0, 1])
    if not near or near[0].high - near[0].low > 0.5:
        return [
            _panel(sample, rank, whole._replace(title=f"{TITLE} its nodes"), close=True, wide=True)
        ]
    line = _panel(sample, rank, whole, close=False, wide=True)
    low, high = np.array([(stretch.low, stretch.high) for stretch in near]).T
    top, foot = np.full_like(low, -0.5), np.full_like(low, len(line.y.ticks or ()) - 0.5)
    frames = Boxes(low, high, top, foot, name="enlarged below", filled=False, outline=palette.MUTED)
    close_ups = [_panel(sample, rank, one, close=True, wide=len(near) == 1) for one in near]
    return [replace(line, marks=[frames, *line.marks]), *close_ups]


def on_card(sample: Sample) -> list[Panel]:
    """The first close-up as plain bars, whose edge is ragged or straight."""
    rows = _rows(sample, None, MOST_CARD_ROWS)
    for stretch in _around_cuts(sample):
        title, low, high, (index,) = stretch
        widths = np.nan_to_num(np.diff(_borders(sample, rows, low, high))) / (high - low)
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
        span = f"Nodes in hash order, from {max(low, 0):.{digits}%} to {min(high, 1):.{digits}%}."
        note = f"{span} {_verdict(sample, stretch)}{_left_out(sample, rows)}"
        return [Panel(title, marks, y=_rank_axis(rows), note=note)]
    return []
