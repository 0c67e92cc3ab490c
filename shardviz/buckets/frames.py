"""The ranks' summary, as a report's facts and DataFrames."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch

from shardviz.buckets.balance import imbalance
from shardviz.buckets.on_rank import Request, Summary
from shardviz.buckets.on_rank.summary import slice_rows
from shardviz.buckets.routes import Route
from shardviz.buckets.tables import BITS

OUTPUT_BYTES = 4  # lookups come out as float32, whatever is stored
Columns = dict[str, Any]


def facts_and_frames(
    summary: Summary, request: Request
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    routes, schedule = request.layout._routes, summary.schedule
    facts: dict[str, Any] = {
        "tables": [asdict(table) for table in request.layout.tables],
        "rows": schedule.rows,
        "batch_size": None if schedule.batched else schedule.units_a_step,
        "steps": schedule.steps,
        "traffic_group": 1 << schedule.traffic_shift,
        "loads_only": request.max_unique is None,
        "unused": summary.unused,
        "notes": dict(zip(routes, summary.notes, strict=True)),
        "trials": {
            name: {remedy: trial.facts() for remedy, trial in trials.items()}
            for name, trials in summary.trials.items()
        },
    }
    loads, buckets, slices, hot = (
        {name: make(route, summary, index) for index, (name, route) in enumerate(routes.items())}
        for make in (_loads, _buckets, _slices, _hot_ids)
    )
    notes = facts["notes"]
    totals = [_totals(routes[name], loads[name], hot[name], notes[name]) for name in routes]
    frames = {
        "tables": pd.DataFrame(totals),
        "loads": _stacked(loads),
        "buckets": _stacked(buckets),
        "slices": _stacked(slices),
        "hot_ids": _stacked(hot),
        "traffic": _traffic(summary),
        "batches": _batches(summary),
        "trials": _trials(summary),
    }
    frames["hot_ids"]["id"] = _as_written(frames["hot_ids"], notes)
    if request.max_unique is None:
        frames = {
            name: frame.drop(columns=["unique_ids", "floor"], errors="ignore")
            for name, frame in frames.items()
        }
    return facts, frames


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
    outputs = np.full(len(ids), summary.notes[index]["samples"]) if table.pooled else ids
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


def _as_written(hot: pd.DataFrame, notes: Mapping[str, Any]) -> np.ndarray:
    """The hot ids. No integer dtype holds both negative ids and unsigned ones, but text does."""
    ids = hot["id"].to_numpy()
    unsigned = hot["table"].isin([name for name, note in notes.items() if note["unsigned"]])
    if not unsigned.any():
        return ids
    if (ids[~unsigned] >= 0).all():
        return ids.view(np.uint64)
    return np.where(unsigned, ids.view(np.uint64).astype(str), ids.astype(str))


def _totals(route: Route, loads: Columns, hot: Columns, note: Mapping[str, Any]) -> Columns:
    return {
        "table": route.table.name,
        "ids": loads["ids"].sum(),
        "unique_ids": loads["unique_ids"].sum(),
        "busiest_rank": loads["ids"].argmax(),
        "imbalance": float(imbalance(loads["ids"])),
        "floor": max(1.0, hot["share"].max(initial=0) * route.world_size),
        "out_of_range": loads["out_of_range"].sum(),
        "negative": note["negative"],
        "missing": note["missing"],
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


def _trials(summary: Summary) -> pd.DataFrame:
    """Each remedy's loads by rank, in the order of the facts' `trials`."""
    loads: Sequence[np.ndarray] = [
        trial.loads.T for trials in summary.trials.values() for trial in trials.values()
    ]
    return pd.DataFrame(
        np.concatenate([np.zeros((0, 3)), *loads]), columns=["all", "held_out", "latest"]
    )
