"""One pass over a rank's share of the ids, reduced to what a report needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardviz.buckets.balance import ALL, BALANCED, HELD_OUT, imbalance
from shardviz.buckets.layout import Layout
from shardviz.buckets.on_rank.counting import Engine
from shardviz.buckets.on_rank.distinct import ID, TOTAL, Counted, hottest
from shardviz.buckets.on_rank.fitting import Fitter, seen
from shardviz.buckets.on_rank.opening import open_share
from shardviz.buckets.on_rank.schedule import Schedule
from shardviz.buckets.on_rank.shares import Share
from shardviz.buckets.on_rank.tally import Tally, summed
from shardviz.buckets.routes import Route
from shardviz.buckets.tables import MOST_ROWS, ceil_div
from shardviz.buckets.trials import Trial
from shardviz.collectives import all_gather, all_reduce, group_device, rank_and_size, together
from shardviz.collectives.groups import Group
from shardviz.errors import InputError

DEFAULT_BATCH_SIZE = 1024
HOT_IDS = 20
SLICES = 128
ROUND_IDS = 1 << 20
LEAST_GAIN = 1.01  # a remedy that does less for a table is not offered
MOST_FITTED_TABLES = 64
MOST_FITTED_SHARDS = 1 << 16


@dataclass(frozen=True)
class Request:
    layout: Layout
    batch_size: int | None
    max_unique: int | None  # None: loads only
    dealt: bool  # the shares are slices of one input


@dataclass
class Summary:
    """Counts over all ranks. Lists have an item for each table."""

    schedule: Schedule
    cells: list[np.ndarray]
    steps: np.ndarray
    traffic: np.ndarray
    notes: list[dict[str, Any]]
    unused: list[str]
    unique_cells: list[np.ndarray] = field(default_factory=list)
    slices: list[np.ndarray] = field(default_factory=list)  # [ids, unique ids]
    hot: list[np.ndarray] = field(default_factory=list)  # [id, count]
    trials: dict[str, dict[str, Trial]] = field(default_factory=dict)


def largest_ids(data: Any, *, group: Group) -> dict[str, int]:
    """The largest id in each column of this share that holds integer ids."""
    share = open_share(data, None)
    largest = dict.fromkeys(share.integer_names(), 0)
    for chunk in share.chunks(list(largest), group_device(group)) if largest else ():
        for name, column in chunk.columns.items():
            if len(column.ids):
                wrapped = column.unsigned and column.ids.min() < 0
                largest[name] = max(largest[name], MOST_ROWS if wrapped else int(column.ids.max()))
    return largest


def summarize(data: Any, request: Request, *, group: Group) -> Summary | None:
    """Count this rank's share. Rank 0 returns the counts of all."""
    features = request.layout.features
    with together(group):
        share = open_share(data, features).select(features)
        rows = sum(part.count() for part in share.parts)
    schedule = _schedule(share, rows, request, group)
    tally = Tally(request.layout, schedule, request.max_unique, group)
    chunks = share.chunks(features, tally.engine.device)
    more = True
    while more:
        with together(group):
            more = tally.read(chunks, rows, ROUND_IDS if tally.counts_ids else None)
        if tally.counts_ids:
            tally.distinct.exchange()
            more = all_reduce(int(more), "max", group)

    *cells, steps, traffic = summed([*tally.cells, tally.steps[:-1], tally.traffic], group)
    unused = dict.fromkeys(name for some in all_gather(list(share.unused), group) for name in some)
    summary = Summary(schedule, cells, steps, traffic, tally.notes(), list(unused))
    if tally.counts_ids:
        counted = tally.distinct.close()
        _describe_distinct(summary, counted, tally)
        _try_remedies(summary, counted, tally)
    return summary if rank_and_size(group)[0] == 0 else None


def _schedule(share: Share, rows: int, request: Request, group: Group) -> Schedule:
    own = (rows, len(share.parts), share.batched, repr(request))
    all_rows, parts, batched, requests = zip(*all_gather(own, group), strict=True)
    if len(set(requests)) > 1:
        raise InputError("The ranks passed different tables or options. Pass the same on each.")
    if not any(all_rows):
        raise InputError("The data has no rows, so there is nothing to route.")
    forms = {form for form, count in zip(batched, all_rows, strict=True) if count}
    if len(forms) > 1:
        raise InputError("Some ranks have batches and others have rows. Give all the same form.")
    if True in forms and request.batch_size is not None:
        raise InputError(
            f"batch_size={request.batch_size} was given, but the data is already in batches. "
            "Leave it out."
        )
    return Schedule.plan(
        all_rows,
        parts if True in forms else None,
        rank_and_size(group)[0],
        request.layout.world_size,
        request.batch_size or DEFAULT_BATCH_SIZE,
        request.dealt,
    )


def _describe_distinct(summary: Summary, counted: Sequence[Counted], tally: Tally) -> None:
    pairs = list(zip(tally.routes, counted, strict=True))
    cells = [_unique_cells(route, own, tally.engine) for route, own in pairs]
    slices = [_slices(route, own, tally.engine) for route, own in pairs]
    totals = summed([*cells, *slices], tally.group)
    summary.unique_cells, summary.slices = totals[: len(cells)], totals[len(cells) :]

    tops = [(_top(own.entries).cpu().numpy(), own.level, own.error) for own in counted]
    by_table = zip(*all_gather(tops, tally.group), strict=True)
    for note, parts in zip(summary.notes, by_table, strict=True):
        entries, levels, errors = zip(*parts, strict=True)
        summary.hot.append(_top(torch.from_numpy(np.concatenate(entries)))[:, : TOTAL + 1].numpy())
        note.update(sampling=2 ** max(levels), count_error=max(errors))


def _top(entries: torch.Tensor) -> torch.Tensor:
    return hottest(entries, entries[:, TOTAL], HOT_IDS)


def _unique_cells(route: Route, counted: Counted, engine: Engine) -> torch.Tensor:
    cells = engine.cells(route, counted.sampled().entries[:, ID])
    return cells.bincount(minlength=len(route.owners)) * 2**counted.level


def slice_rows(rows: int) -> int:
    return max(ceil_div(rows, SLICES), 1)


def _slices(route: Route, counted: Counted, engine: Engine) -> torch.Tensor:
    """Ids and unique ids in equal slices of the rows, which show crowding inside a block."""
    rows = route.table.rows

    def places(entries: torch.Tensor) -> torch.Tensor:
        ids = entries[:, ID]
        return torch.where((ids >= 0) & (ids < rows), ids // slice_rows(rows), SLICES)

    entries = counted.weighted()
    at = places(entries)
    ids = at.new_zeros(SLICES + 1).index_add_(0, at, entries[:, TOTAL])
    at = places(counted.sampled().entries) if counted.level else at
    unique = at.bincount(minlength=SLICES + 1) * 2**counted.level
    return torch.stack([ids, unique])[:, : ceil_div(rows, slice_rows(rows))]


def _try_remedies(summary: Summary, counted: Sequence[Counted], tally: Tally) -> None:
    """Try every remedy on the worst tables, and keep those that help on the rows they may see."""
    routes, group = tally.routes, tally.group
    skews = [
        imbalance(route.by_rank(own)) for route, own in zip(routes, summary.cells, strict=True)
    ]
    most = min(MOST_FITTED_TABLES, MOST_FITTED_SHARDS // tally.schedule.world_size)
    worst = np.argsort(np.negative(skews), kind="stable")[:most].tolist()
    for index in sorted(index for index in worst if skews[index] > BALANCED):
        route, note = routes[index], summary.notes[index]
        fitter = Fitter(route, counted[index], tally.engine, group)
        trials = fitter.trials(note["largest_id"])
        today = trials["today"]
        if not today.loads[HELD_OUT].any():
            continue
        note["held_out_floor"] = fitter.floor(today)
        bar = imbalance(seen(today.loads, HELD_OUT)) / LEAST_GAIN
        kept = {name: t for name, t in trials.items() if imbalance(seen(t.loads, HELD_OUT)) < bar}
        own = tally.batches.loads(index, route, int(tally.cells[index].sum()), tally.engine)
        left, latest = all_reduce(own, "sum", group)
        if 0 < left.max() * BALANCED < today.loads[ALL].max():
            # Nothing is fitted here, so every sampled batch counts as held out.
            loads = np.stack([left, left, latest if latest.any() else left])
            kept["deduplicate"] = Trial(route.table, loads)
        summary.trials[route.table.name] = {"today": today, **kept}
