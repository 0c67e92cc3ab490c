"""A report's DataFrames: made from the ranks' summary, and read back by table and by rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from shardviz.buckets.model.balance import imbalance
from shardviz.buckets.model.candidates import CandidateFix
from shardviz.buckets.model.layout import Layout
from shardviz.buckets.model.routes import Route
from shardviz.buckets.model.tables import BITS
from shardviz.buckets.on_rank.loads import TableNotes
from shardviz.buckets.on_rank.summary import Request, Summary, slice_rows
from shardviz.buckets.report.facts import BucketFacts

OUTPUT_BYTES = 4  # lookups come out as float32, whatever is stored
Columns = dict[str, Any]


@dataclass(frozen=True, eq=False)
class BucketData:
    """A report's facts and frames, as findings, comparisons and charts read them."""

    facts: BucketFacts
    frames: Mapping[str, pd.DataFrame]
    world_size: int

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.facts.tables, self.world_size)

    @property
    def summary(self) -> pd.DataFrame:
        return self.frames["tables"]

    @cached_property
    def worst_first(self) -> pd.DataFrame:
        """`summary`, still indexed by each table's place in the layout."""
        return self.summary.sort_values(["imbalance", "ids"], ascending=False, kind="stable")

    @property
    def total_imbalance(self) -> float:
        return float(imbalance(self.by_rank("ids").sum(0)))

    @cached_property
    def candidates(self) -> dict[str, dict[str, CandidateFix]]:
        """By table and fix. The fix "today" changes nothing."""
        loads = iter(self.frames["trials"].to_numpy().reshape(-1, self.world_size, 3))
        return {
            name: {
                fix: CandidateFix(one.table, next(loads).T, one.remap, one.replicated)
                for fix, one in own.items()
            }
            for name, own in self.facts.trials.items()
        }

    def by_rank(self, column: str) -> np.ndarray:
        """A column of `loads`, as [table, rank]."""
        return self.frames["loads"][column].to_numpy().reshape(-1, self.world_size)

    def rows_of(self, frame: str, table: str) -> pd.DataFrame:
        return self.frames[frame].iloc[self._places[frame].get(table, [])]

    @cached_property
    def _places(self) -> dict[str, dict[str, np.ndarray]]:
        frames = ("buckets", "slices", "hot_ids")
        return {name: self.frames[name].groupby("table").indices for name in frames}


def bucket_frames(summary: Summary, request: Request) -> dict[str, pd.DataFrame]:
    routes = request.layout._routes
    loads, buckets, slices, hot = (
        {name: make(route, summary, index) for index, (name, route) in enumerate(routes.items())}
        for make in (_loads, _buckets, _slices, _hot_ids)
    )
    notes = dict(zip(routes, summary.notes, strict=True))
    totals = [_totals(routes[name], loads[name], hot[name], notes[name]) for name in routes]
    frames = {
        "tables": pd.DataFrame(totals),
        "loads": _stacked(loads),
        "buckets": _stacked(buckets),
        "slices": _stacked(slices),
        "hot_ids": _stacked(hot),
        "traffic": _traffic(summary),
        "batches": _batches(summary),
        "trials": _candidate_loads(summary),
    }
    frames["hot_ids"]["id"] = _as_written(frames["hot_ids"], notes)
    if request.max_unique is None:
        frames = {
            name: frame.drop(columns=["unique_ids", "floor"], errors="ignore")
            for name, frame in frames.items()
        }
    return frames


def _stacked(parts: Mapping[str, Columns]) -> pd.DataFrame:
    """Each table's columns, one under another."""
    columns = list(next(iter(parts.values())))
    names = pd.Index(list(parts)).repeat([len(part[columns[0]]) for part in parts.values()])
    joined = {name: np.concatenate([part[name] for part in parts.values()]) for name in columns}
    return pd.DataFrame({"table": names, **joined}, copy=False)


def _unique_cells(summary: Summary, index: int) -> np.ndarray:
    cells = summary.cells[index]
    # An estimate from a sample can overshoot.
    return np.minimum(summary.unique_cells[index], cells) if summary.unique_cells else cells * 0


def _loads(route: Route, summary: Summary, index: int) -> Columns:
    table, cells = route.table, summary.cells[index]
    ids, unique = route.by_rank(cells), route.by_rank(_unique_cells(summary, index))
    rows, dim = np.diff(route.edges), float(table.dim or np.nan)
    # A virtual or managed table stores only the rows that it has met.
    stored = rows if table.kind == "ordinary" else unique if summary.unique_cells else rows * np.nan
    # A pooled table gives a partial sum on every rank for every sample.
    outputs = np.full(len(ids), summary.notes[index].samples) if table.pooled else ids
    return {
        "rank": np.arange(route.world_size),
        "ids": ids,
        "unique_ids": unique,
        "out_of_range": cells[route.buckets :],
        "rows": rows,
        "memory_bytes": stored * np.ceil(dim * BITS[table.dtype] / 8),
        "output_bytes": outputs * dim * OUTPUT_BYTES,
    }


def _buckets(route: Route, summary: Summary, index: int) -> Columns:
    count = route.buckets
    return {
        "bucket": np.arange(count),
        "rank": route.owners[:count].astype(np.int64),
        "ids": summary.cells[index][:count],
        "unique_ids": _unique_cells(summary, index)[:count],
    }


def _slices(route: Route, summary: Summary, index: int) -> Columns:
    ids, unique = summary.slices[index] if summary.slices else np.zeros((2, 0), np.int64)
    step = slice_rows(route.table.rows)
    first = np.arange(len(ids)) * step
    rows = np.minimum(route.table.rows - first, step)
    return {"first_row": first, "rows": rows, "ids": ids, "unique_ids": unique}


def _hot_ids(route: Route, summary: Summary, index: int) -> Columns:
    ids, counts = summary.hot[index].T if summary.hot else np.zeros((2, 0), np.int64)
    ranks = route.ranks(route.cells(torch.tensor(ids))).numpy()
    share = counts / max(summary.cells[index].sum(), 1)
    return {"id": ids, "rank": ranks, "count": counts, "share": share}


def _as_written(hot: pd.DataFrame, notes: Mapping[str, TableNotes]) -> np.ndarray:
    """The hot ids. No integer dtype holds both negative ids and unsigned ones, but text does."""
    ids = hot["id"].to_numpy()
    unsigned = hot["table"].isin([name for name, note in notes.items() if note.unsigned])
    if not unsigned.any():
        return ids
    if (ids[~unsigned] >= 0).all():
        return ids.view(np.uint64)
    return np.where(unsigned, ids.view(np.uint64).astype(str), ids.astype(str))


def _totals(route: Route, loads: Columns, hot: Columns, note: TableNotes) -> Columns:
    return {
        "table": route.table.name,
        "ids": loads["ids"].sum(),
        "unique_ids": loads["unique_ids"].sum(),
        "busiest_rank": loads["ids"].argmax(),
        "imbalance": float(imbalance(loads["ids"])),
        "floor": max(1.0, hot["share"].max(initial=0) * route.world_size),
        "out_of_range": loads["out_of_range"].sum(),
        "negative": note.negative,
        "missing": note.missing,
    }


def _traffic(summary: Summary) -> pd.DataFrame:
    source, target = np.indices(summary.traffic.shape).reshape(2, -1)
    shift = summary.schedule.traffic_shift
    return pd.DataFrame(
        {"source": source << shift, "target": target << shift, "ids": summary.traffic.ravel()}
    )


def _batches(summary: Summary) -> pd.DataFrame:
    steps = summary.steps
    return pd.DataFrame(
        {
            "step": np.arange(len(steps)) * summary.schedule.step_stride,
            "ids": steps.sum(1),
            "slowest_rank": steps.argmax(1),
            "slowest_ids": steps.max(1),
            "imbalance": imbalance(steps),
        }
    )


def _candidate_loads(summary: Summary) -> pd.DataFrame:
    """Each fix's loads by rank, in the order of the facts' `trials`."""
    loads: Sequence[np.ndarray] = [
        candidate.loads.T
        for candidates in summary.trials.values()
        for candidate in candidates.values()
    ]
    return pd.DataFrame(
        np.concatenate([np.zeros((0, 3)), *loads]), columns=["all", "held_out", "latest"]
    )
