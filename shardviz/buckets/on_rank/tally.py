"""A rank's running counts of where its ids go."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shardviz.buckets.layout import Layout
from shardviz.buckets.on_rank.counting import engine_for
from shardviz.buckets.on_rank.distinct import DistinctIds
from shardviz.buckets.on_rank.duplicates import BatchSample
from shardviz.buckets.on_rank.schedule import Schedule
from shardviz.buckets.on_rank.shares import Chunk, Column
from shardviz.buckets.tables import ceil_div
from shardviz.collectives import all_gather, all_reduce, group_device
from shardviz.collectives.groups import Group
from shardviz.runtime import set_progress


class Tally:
    """Counts by cell, by step and by sender; with `max_unique`, by id too."""

    def __init__(
        self, layout: Layout, schedule: Schedule, max_unique: int | None, group: Group
    ) -> None:
        self.schedule, self.group, self.counts_ids = schedule, group, max_unique is not None
        self.engine = engine = engine_for(group_device(group))
        self.routes = list(layout._routes.values())
        side = ceil_div(schedule.world_size, 1 << schedule.traffic_shift)
        self.cells = [engine.zeros(len(route.owners)) for route in self.routes]
        self.steps = engine.zeros(schedule.kept_steps + 1, schedule.world_size)
        self.traffic = engine.zeros(side, side)
        self.sums = np.zeros((len(self.routes), 3), np.int64)  # missing, negative, samples
        self.peaks = np.full((len(self.routes), 2), -1)  # largest id, unsigned
        self.distinct = DistinctIds(len(self.routes), max_unique or 0, engine, group)
        self.batches = BatchSample(schedule)

    def read(self, chunks: Iterator[Chunk], rows: int, most_ids: int | None) -> bool:
        """Count chunks until they held `most_ids`. Returns whether there may be more."""
        count = 0
        for chunk in chunks:
            self._add(chunk)
            set_progress((chunk.first_row + chunk.rows) / rows)
            count += sum(len(column.ids) for column in chunk.columns.values())
            if most_ids and count >= most_ids:
                return True
        return False

    def _add(self, chunk: Chunk) -> None:
        schedule = self.schedule
        runs, first_row = schedule.runs(chunk), schedule.first_row + chunk.first_row
        slots = schedule.slots(runs)
        if self.counts_ids:
            self.batches.begin(chunk, runs)
        for table, route in enumerate(self.routes):
            for feature in route.table.features:
                column = chunk.columns[feature]
                edges = column.offsets(runs.edges)
                totals = (self.cells[table], self.steps, self.traffic)
                cut = (edges, slots, runs.sources)
                self.engine.tally(column.ids, cut, route, schedule.traffic_shift, totals)
                self._note(table, column)
                if self.counts_ids:
                    self.distinct.add(table, column, first_row, schedule.first_latest_row)
                    self.batches.add(table, column.ids, edges)

    def _note(self, table: int, column: Column) -> None:
        least, largest = self.engine.bounds(column.ids) if len(column.ids) else (0, -1)
        negative = int((column.ids < 0).sum()) if least < 0 and not column.unsigned else 0
        self.sums[table] += column.missing, negative, column.rows
        self.peaks[table] = np.maximum(self.peaks[table], (largest, column.unsigned and least < 0))

    def notes(self) -> list[dict[str, Any]]:
        """What all the ranks noticed about each table's ids."""
        sums, peaks = zip(*all_gather((self.sums, self.peaks), self.group), strict=True)
        return [
            {"missing": missing, "negative": negative, "samples": samples}
            | {"largest_id": largest, "unsigned": unsigned > 0}
            for (missing, negative, samples), (largest, unsigned) in zip(
                np.sum(sums, 0).tolist(), np.max(peaks, 0).tolist(), strict=True
            )
        ]


def summed(tensors: Sequence[torch.Tensor], group: Group) -> list[np.ndarray]:
    """Add up each tensor over the ranks, in one collective."""
    flat = all_reduce(torch.cat([tensor.flatten() for tensor in tensors]), "sum", group).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(like.shape).numpy() for part, like in zip(parts, tensors, strict=True)]
