"""A sample of whole batches, to learn what dropping each batch's duplicates would leave."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

from shardviz.buckets.on_rank.counting import Engine
from shardviz.buckets.on_rank.schedule import Runs, Schedule
from shardviz.buckets.on_rank.shares import Chunk
from shardviz.buckets.routes import Route
from shardviz.buckets.tables import ceil_div

MOST_BATCHES = 64
MOST_IDS = 1 << 20


@dataclass
class _Batch:
    latest: bool
    ids: dict[int, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))
    size: int = 0


class BatchSample:
    """Evenly spaced batches of this rank's share; the spacing doubles when they hold too much."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._spacing = max(1, ceil_div(schedule.units, schedule.units_a_step * MOST_BATCHES))
        self._kept: dict[int, _Batch] = {}
        self._current: dict[int, _Batch] = {}  # by their run in the chunk
        self._last, self._last_number = (-1, -1), -1

    def begin(self, chunk: Chunk, runs: Runs) -> None:
        """Choose among the batches of a new chunk, of which the first may have begun already."""
        while len(self._kept) > 1 and sum(batch.size for batch in self._kept.values()) > MOST_IDS:
            self._spacing *= 2
            self._kept = {n: batch for n, batch in self._kept.items() if not n % self._spacing}
        first = self._last_number + ((runs.sources[0], runs.steps[0]) != self._last)
        self._last = runs.sources[-1], runs.steps[-1]
        self._last_number = first + len(runs.steps) - 1
        latest_from = self._schedule.first_latest_row - self._schedule.first_row - chunk.first_row
        self._current = {
            run: self._kept.setdefault(first + run, _Batch(runs.edges[run] >= latest_from))
            for run in range(-first % self._spacing, len(runs.steps), self._spacing)
        }

    def add(self, table: int, ids: torch.Tensor, id_edges: np.ndarray) -> None:
        for run, batch in self._current.items():
            own = ids[id_edges[run] : id_edges[run + 1]].clone()
            batch.ids[table].append(own)
            batch.size += len(own)

    def loads(self, table: int, route: Route, total: int, engine: Engine) -> np.ndarray:
        """Ids per rank without duplicates, scaled to the `total` seen: [all, latest]."""
        loads, sampled = np.zeros((2, route.world_size)), 0
        for latest in (False, True):
            chosen = [batch for batch in self._kept.values() if batch.latest == latest]
            batches = [torch.cat(batch.ids[table]) for batch in chosen]
            sampled += sum(map(len, batches))
            ids = torch.cat([engine.zeros(0), *(batch.unique() for batch in batches)])
            cells = engine.cells(route, ids).bincount(minlength=len(route.owners))
            loads[: 1 + latest] += route.by_rank(cells.cpu().numpy())
        return loads * total / max(sampled, 1)
