"""Fit each remedy to one table's distinct ids, and count the loads that it would give."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from shardviz.buckets.balance import ALL, HELD_OUT, LATEST
from shardviz.buckets.on_rank.counting import Engine
from shardviz.buckets.on_rank.distinct import ID, TOTAL, Counted, hottest
from shardviz.buckets.remaps import Remap, even_buckets, spread, with_hot_ids
from shardviz.buckets.routes import Route
from shardviz.buckets.tables import Table, ceil_div, with_buckets
from shardviz.buckets.trials import Trial
from shardviz.collectives import all_gather, all_reduce, rank_and_size
from shardviz.collectives.groups import Group

LEAST_HOT = 1000
_SLICE = 1 << 17  # entries at a time, so that the temporaries stay in cache


def seen(counts: np.ndarray, unseen: int) -> np.ndarray:
    """Of counts or loads by fold, those that a fit may look at."""
    return counts[ALL] - counts[unseen]


class Fitter:
    """Every rank holds some of the ids, makes the same calls, and gets the same trials."""

    def __init__(self, route: Route, counted: Counted, engine: Engine, group: Group) -> None:
        self.route, self.engine, self.group = route, engine, group
        self.table, self.world = route.table, route.world_size
        self.entries = counted.weighted()
        self.hot = self._gather_hot(counted.heavy().entries)

    def floor(self, today: Trial) -> float:
        """The least imbalance that any routing could give on the held-out rows."""
        counts = np.concatenate([hot[:, TOTAL + HELD_OUT] for hot in self.hot.values()])
        return max(1.0, counts.max(initial=0) * self.world / max(today.loads[HELD_OUT].sum(), 1))

    def trials(self, largest_id: int) -> dict[str, Trial]:
        table = self.table
        trials = {
            "today": self._try(table),
            "hash": self._try(*spread(table, self.world, hashed=True)),
        }
        trials["replicate"] = self._replicate(trials["today"])
        trials["replicate_and_hash"] = self._replicate(trials["hash"])
        if table.rows:
            trials["interleave"] = self._try(*spread(table, self.world, hashed=False))
            bases = trials["interleave"], trials["hash"]
            trials["fitted"] = _scored(*(self._place(bases, fold) for fold in (HELD_OUT, LATEST)))
        if table.kind == "ordinary":
            trials["boundaries"] = _scored(*self._boundaries())
        if table.buckets and table.buckets % self.world:
            even = even_buckets(table.buckets, self.world)
            trials["buckets"] = self._try(with_buckets(table, even))
        if 0 <= 2 * largest_id < table.rows and table.boundaries is None:
            buckets = table.buckets or 1
            trials["shrink"] = self._try(
                replace(table, rows=ceil_div(largest_id + 1, buckets) * buckets)
            )
        return trials

    def _try(self, table: Table, remap: Remap | None = None) -> Trial:
        loads = self._loads(self.entries, table, remap)
        return Trial(table, all_reduce(loads, "sum", self.group), remap)

    def _loads(self, entries: torch.Tensor, table: Table, remap: Remap | None) -> np.ndarray:
        route = self.route if table is self.table else Route(table, self.world)
        counts = self.engine.zeros(len(route.owners), 3)
        for part in entries.split(_SLICE):
            ids = part[:, ID].contiguous()
            self.engine.weigh(route, remap(ids) if remap else ids, part, counts)
        return route.by_rank(counts.cpu().numpy()).T.astype(float)

    def _gather_hot(self, entries: torch.Tensor) -> dict[int, np.ndarray]:
        """The hottest entries of all ranks, as each of the two fits sees them."""

        def top(entries: torch.Tensor, unseen: int) -> torch.Tensor:
            counts = entries[:, TOTAL] - entries[:, TOTAL + unseen]
            return hottest(entries, counts, max(LEAST_HOT, 4 * self.world)).cpu()

        folds = (HELD_OUT, LATEST)
        gathered = zip(*all_gather([top(entries, fold) for fold in folds], self.group), strict=True)
        return {
            fold: top(torch.cat(parts), fold).numpy()
            for fold, parts in zip(folds, gathered, strict=True)
        }

    def _without_hot(self, trial: Trial, unseen: int) -> np.ndarray:
        hot = torch.from_numpy(self.hot[unseen]).to(self.engine.device)
        return trial.loads - self._loads(hot, trial.table, trial.remap)

    def _replicate(self, base: Trial) -> Trial:
        """A replicated row is looked up by whichever rank meets it, so its load is even."""

        def fit(unseen: int) -> Trial:
            hot = self.hot[unseen]
            loads = self._without_hot(base, unseen) + hot[:, TOTAL:].sum(0)[:, None] / self.world
            return replace(base, loads=loads, replicated=sorted(hot[:, ID].tolist()))

        return _scored(fit(HELD_OUT), fit(LATEST))

    def _place(self, bases: Sequence[Trial], unseen: int) -> Trial:
        """Spread the cold ids, then put each hot one, hottest first, on the lightest rank."""
        tails = [(self._without_hot(base, unseen), base) for base in bases]
        loads, base = min(tails, key=lambda tail: seen(tail[0], unseen).max())
        hot = self.hot[unseen]
        lightest = sorted((load, rank) for rank, load in enumerate(seen(loads, unseen).tolist()))
        ranks = []
        for count in seen(hot[:, TOTAL:].T, unseen).tolist():
            load, rank = lightest[0]
            heapq.heapreplace(lightest, (load + count, rank))
            ranks.append(rank)
        np.add.at(loads.T, ranks, hot[:, TOTAL:])
        assert base.remap is not None
        table, remap = with_hot_ids(base.table, base.remap, hot[:, ID].tolist(), ranks)
        return Trial(table, loads, remap)

    def _boundaries(self) -> list[Trial]:
        """Cut the rows where the running count passes each rank's share."""
        sample = np.concatenate(all_gather(self._sample(), self.group))
        sample = sample[(sample[:, ID] >= 0) & (sample[:, ID] < self.table.rows)]
        sample = sample[sample[:, ID].argsort()]
        ids, rows = np.append(sample[:, ID], self.table.rows), self.table.rows
        trials = []
        for unseen in (HELD_OUT, LATEST):
            counts = seen(sample[:, TOTAL:].T, unseen)
            shares = counts.sum() * np.arange(1, self.world) / self.world
            cuts = ids[np.searchsorted(counts.cumsum() - counts / 2, shares)]
            trials.append(self._try(replace(self.table, boundaries=(0, *cuts.tolist(), rows))))
        return trials

    def _sample(self) -> np.ndarray:
        """This rank's entries or, if they are many, a draw in proportion to their counts."""
        most = max(1 << 16, 256 * self.world) // rank_and_size(self.group)[1] + 1
        if len(self.entries) <= most:
            return self.entries.cpu().numpy()
        running = self.entries[:, TOTAL].cumsum(0)
        stride = ceil_div(int(running[-1]), most)
        marks = torch.arange(stride // 2, int(running[-1]), stride, device=running.device)
        drawn, times = torch.searchsorted(running, marks, right=True).unique(return_counts=True)
        sample = self.entries[drawn].cpu().numpy()
        scale = times.cpu().numpy() * stride / sample[:, TOTAL]
        sample[:, TOTAL:] = np.rint(sample[:, TOTAL:] * scale[:, None])
        return sample


def _scored(fit: Trial, earlier_fit: Trial) -> Trial:
    """The fit that is offered, with the latest rows' loads from the one that did not see them."""
    return replace(fit, loads=np.stack([*fit.loads[:LATEST], earlier_fit.loads[LATEST]]))
