"""The DataFrames of this subject's reports, from the model's values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shardviz.axes.model.boxes import TileBoxes
from shardviz.axes.model.mesh import Mesh, devices_by_rank
from shardviz.axes.model.move import Move
from shardviz.axes.model.problem import Assignment, Problem
from shardviz.axes.model.rule import Rule
from shardviz.axes.model.shapes import ITEM_SIZES, shape_text
from shardviz.axes.model.subaxes import axes_text, ways
from shardviz.axes.ops.execution import MeasuredReshard
from shardviz.axes.report.findings import assignment_text
from shardviz.axes.strategies.steps import AxisChoice

if TYPE_CHECKING:
    import pandas as pd


def frame(columns: Any, **options: Any) -> pd.DataFrame:
    """A DataFrame. pandas is loaded only now, as resolving an op does not need it."""
    import pandas as pd

    return pd.DataFrame(columns, **options)


def storable(count: int) -> int | float:
    """Parquet has no integer past 2^63."""
    return count if count < 2**63 else float(count)


def factors_frame(rule: Rule, assignment: Assignment) -> pd.DataFrame:
    columns = {"factor": rule.names, "size": rule.sizes, "kind": rule.kinds}
    chosen = {"axes": [*map(axes_text, assignment)], "ways": [*map(ways, assignment)]}
    return frame({**columns, **chosen})


def strategies_frame(problem: Problem, choices: Mapping[str, AxisChoice]) -> pd.DataFrame:
    return frame(
        {
            "strategy": name,
            "assignment": assignment_text(problem.rule, choice.assignment),
            "ways": problem.work_ways(choice.assignment),
            "moved_bytes": storable(problem.moved_bytes(choice.assignment)),
            "complete": choice.complete,
        }
        | ({"seconds": problem.cost(choice.assignment)} if problem.hardware else {})
        for name, choice in choices.items()
    )


def reshards_frame(moves: Mapping[str, Move]) -> pd.DataFrame:
    return frame(
        {
            "tensor": name,
            "shape": shape_text(move.shape),
            "source": str(move.source),
            "target": str(move.target),
            "pattern": move.pattern,
            "moved_bytes": storable(move.moved_bytes),
            "peak_bytes": int(move.peak_bytes().max()),
        }
        for name, move in moves.items()
    )


def loads_frame(moves: Mapping[str, Move], ranks: int) -> pd.DataFrame:
    return frame(
        {
            "rank": np.arange(ranks),
            "received_bytes": sum(move.received_bytes() for move in moves.values()),
            "peak_bytes": sum(move.peak_bytes() for move in moves.values()),
        }
    )


def traffic_frame(table: np.ndarray) -> pd.DataFrame:
    sources, targets = np.nonzero(table)
    return frame({"source": sources, "target": targets, "bytes": table[sources, targets]})


def tiles_frame(mesh: Mesh, boxes: TileBoxes, dtype: str) -> pd.DataFrame:
    sizes = boxes.sizes()
    columns = {"rank": np.arange(mesh.size), "device": devices_by_rank(mesh)}
    columns |= {"elements": sizes, "bytes": sizes * ITEM_SIZES[dtype]}
    for dim, (starts, stops) in enumerate(zip(*boxes, strict=True)):
        columns |= {f"start_{dim}": starts, f"stop_{dim}": stops}
    return frame(columns)


def run_frames(
    moves: Mapping[str, Move], by_rank: Sequence[Sequence[MeasuredReshard]]
) -> dict[str, pd.DataFrame]:
    sent = np.array([[one.sent_bytes for one in measured] for measured in by_rank])
    errors = np.array([[one.max_error for one in measured] for measured in by_rank])
    reshards = {
        "tensor": list(moves),
        "pattern": [move.pattern for move in moves.values()],
        "planned_bytes": [move.moved_bytes for move in moves.values()],
        "moved_bytes": sent.sum(axis=(0, 2)),
        "max_error": errors.max(axis=0),
    }
    return {"reshards": frame(reshards), "traffic": traffic_frame(sent.sum(axis=1))}
