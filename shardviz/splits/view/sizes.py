"""How much is in each split: by rank and by class. An audit draws these too."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from shardviz.display import Axis, Bars, Panel, Section, markup, rank_bars
from shardviz.display.charts import name_axis
from shardviz.splits.view.verdicts import colours
from shardviz.text import shorten

MOST_CLASSES = 12
MOST_SERIES = 7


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


def classes(frame: pd.DataFrame, node_type: str) -> list[Panel]:
    """Each class's nodes by split; those that a split lacks come first."""
    rows = frame[frame["type"] == node_type]
    if rows.empty:
        return []
    splits = rows["split"].unique().tolist()
    counts = rows["nodes"].to_numpy().reshape(-1, len(splits))
    totals, lacks = counts.sum(axis=1), (counts == 0) & counts.any(axis=0)
    shown = np.lexsort((-totals, ~lacks.any(axis=1)))[:MOST_CLASSES]
    labels = [str(label) for label in rows["label"].iloc[shown * len(splits)]]
    text = [
        f"✕ none in {shorten(splits[lacks[row].argmax()], 12)}"
        if lacks[row].any()
        else f"{totals[row]:,}"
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
    note = "Shares of each class, then its total."
    if len(totals) > len(shown):
        note += (
            f" Showing {len(shown)} of {len(totals):,}: any that a split lacks, then the largest."
        )
    x, y = Axis(unit="percent", range=(0, 1.08)), name_axis(labels)
    return [Panel("Classes in each split", marks, x=x, y=y, height=56 + 24 * len(shown), note=note)]
