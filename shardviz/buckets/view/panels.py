"""The charts of ids: by bucket, along a table's rows, between ranks and by step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardviz import display as d
from shardviz.buckets.model.balance import percent, times
from shardviz.buckets.model.tables import ceil_div
from shardviz.buckets.report.frames import BucketData
from shardviz.display import palette
from shardviz.display.charts import name_axis

NOUNS = {
    "ids": "ids",
    "unique_ids": "unique ids",
    "lookup_bytes": "lookup bytes",
    "output_bytes": "output bytes",
    "memory_bytes": "memory",
}
MOST_BOXES = 160
MOST_BOUNDARIES = 64
MOST_STEPS = 300
MOST_HOT = 8


def written(value: float, unit: str) -> str:
    """A value of one of the columns of `loads`."""
    return d.byte_size(value) if unit.endswith("_bytes") else f"{round(value):,}"


def bucket_strips(data: BucketData, colours: Mapping[str, str], count: str, rank: int) -> d.Panel:
    """A strip for each of the tables in `colours`: its buckets in row order."""
    world = data.world_size
    marks: list[d.Mark] = []
    for row, (name, colour) in enumerate(colours.items()):
        marks += _strip(data, name, colour, count, rank, row)
    note = f"Within a table, a stronger colour is more {NOUNS[count]}. Rank {rank} is framed."
    note += " Lines mark the rank boundaries." * (1 < world <= MOST_BOUNDARIES)
    if any(data.layout._route(name).buckets > MOST_BOXES for name in colours):
        note += f" Past {MOST_BOXES} buckets, a box is the busiest of its neighbours."
    if len(colours) < len(data.summary):
        note += f" {len(colours)} of {len(data.summary):,} tables."
    return d.Panel(
        "Buckets in row order",
        marks,
        x=d.Axis("of the table's rows", range=(-0.003, 1.003), unit="percent", grid=False),
        y=name_axis(list(colours)),
        height=76 + 34 * len(colours),
        note=note,
        wide=True,
    )


def _strip(
    data: BucketData, name: str, colour: str, count: str, rank: int, row: int
) -> list[d.Mark]:
    route = data.layout._route(name)
    loads, table = data.rows_of("buckets", name)[count].to_numpy(), route.table
    if table.kind == "ordinary":
        edges = route.edges / table.rows
    else:
        edges = np.arange(route.buckets + 1) / route.buckets
    run = ceil_div(len(loads), MOST_BOXES)
    starts = np.arange(0, len(loads), run)
    shown = starts + np.pad(loads, (0, -len(loads) % run)).reshape(-1, run).argmax(1)
    owners, top, bottom = route.owners[shown].tolist(), row - 0.36, row + 0.36
    boxes = d.Boxes(
        edges[starts],
        edges[np.minimum(starts + run, len(loads))],
        np.full(len(starts), top),
        np.full(len(starts), bottom),
        colour=colour,
        shade=0.8 * loads[shown] / max(loads.max(), 1),
        hover=[
            f"{d.shorten(name)}, bucket {bucket} on rank {owner}\n{loads[bucket]:,} {NOUNS[count]}"
            for bucket, owner in zip(shown.tolist(), owners, strict=True)
        ],
        text=[f"{load:,}" for load in loads] if len(loads) <= 12 else None,
        pick=d.Pick("rank", owners),
    )
    boundaries = edges[np.append(0, route.rank_buckets.cumsum())]
    inner = boundaries[1:-1] if route.world_size <= MOST_BOUNDARIES else boundaries[:0]
    lines = d.Lines(
        inner.repeat(3),
        [top, bottom, np.nan] * len(inner),
        colour=palette.INK,
        width=1,
        opacity=0.6,
    )
    left, right = boundaries[rank : rank + 2]
    frame = [left, right, right, left, left], [top, top, bottom, bottom, top]
    return [boxes, lines, d.Lines(*frame, colour=palette.INK, width=2.2)]


def along_rows(data: BucketData, name: str, colour: str, count: str, rank: int) -> d.Panel:
    slices, route = data.rows_of("slices", name), data.layout._route(name)
    first, rows, loads = (slices[column].tolist() for column in ("first_row", "rows", count))
    bars = d.Bars(
        np.array(first, float) + rows[0] / 2,
        loads,
        colour=colour,
        width=0.9 * rows[0],
        hover=[
            f"rows {one:,} to {one + size - 1:,}\n{load:,} {NOUNS[count]}"
            for one, size, load in zip(first, rows, loads, strict=True)
        ],
    )
    edges = route.edges.astype(float).tolist()
    marks: list[d.Mark] = [bars]
    note = f"Rank {rank} holds none of them."
    if (block := data.layout._placement(name).block_on(rank)) is not None:
        marks.append(d.Band(x=(edges[block], edges[block + 1])))
        note = f"Rank {rank}'s rows are tinted."
    if 1 < route.world_size <= MOST_BOUNDARIES // 4:
        marks += [d.Guide(x=edge) for edge in edges[1:-1]]
        note += " Dashed lines mark the rank boundaries."
    x = d.Axis("row", range=(0, route.table.rows), grid=False)
    title = f"{NOUNS[count].capitalize()} along the rows of {d.shorten(name)}"
    return d.Panel(title, marks, x=x, note=note, hover_by="x")


def hot_ids(data: BucketData, name: str, colour: str) -> d.Panel:
    hot = data.rows_of("hot_ids", name).head(MOST_HOT)
    ids, share = [str(id_) for id_ in hot["id"].tolist()], hot["share"].iloc[0]
    placement, ranks = data.layout._placement(name), hot["rank"].tolist()
    where = [f" (rank {rank})" * (len(placement.holders) == 1 and rank >= 0) for rank in ranks]
    note = f"The hottest is {percent(share)} of the table's ids"
    if placement.table.is_row_wise or placement.blocks > 1:
        note += f"; a rank's fair share is {percent(1 / placement.blocks)}"
    is_hashed = name in data.facts.setup.hashed  # a look-up would hash these again
    return d.ranked_bars(
        f"Hottest ids of {d.shorten(name)}" + ", after hashing" * is_hashed,
        [f"id {id_}{rank}" for id_, rank in zip(ids, where, strict=True)],
        hot["count"].tolist(),
        x=d.Axis("lookups"),
        colour=colour,
        pick=None if is_hashed else d.Pick("find", ids),
        note=f"{note}.",
    )


def traffic(data: BucketData, rank: int) -> d.Panel:
    source, target, ids = (
        data.frames["traffic"][name].to_numpy() for name in ("source", "target", "ids")
    )
    world = data.world_size
    note = "A data-parallel table's ids stay on their sender."
    note *= any(one.is_replicated for one in data.placements)
    return d.traffic_map(
        "Ids sent", source, target, ids, ranks=world, rank=rank, unit="number", note=note
    )


def steps(data: BucketData) -> d.Panel:
    batches, size = data.frames["batches"], data.facts.batch_size
    run = ceil_div(len(batches), MOST_STEPS)
    shown = batches.loc[batches["slowest_ids"].groupby(batches.index // run).idxmax()]
    step, slowest = shown["step"].to_numpy(), shown["slowest_ids"].to_numpy()
    mean = shown["ids"].to_numpy() / data.world_size
    hover = [
        f"step {row.step:,}: rank {row.slowest_rank} receives {row.slowest_ids:,} ids\n"
        f"{times(row.imbalance)} the mean"
        for row in shown.itertuples()
    ]
    dot = 6 if len(step) <= 40 else 2
    marks: list[d.Mark] = [
        d.Lines(step, slowest, name="slowest rank", colour=palette.ALERT),
        d.Lines(step, mean, name="mean", colour=palette.MUTED, dashed=True),
        d.Points(step, mean, colour=palette.MUTED, size=dot),
        d.Points(step, slowest, colour=palette.ALERT, size=dot, hover=hover),
    ]
    note = f"Each rank sends up to {d.counted(size, 'row') if size else 'one batch'} a step."
    if len(shown) < data.facts.steps:
        note += (
            f" The slowest {len(shown)} of {len(batches):,} counted steps, one from each stretch"
        )
        note += f"; there are {data.facts.steps:,} in all."
    x = d.Axis("step", range=(-0.5, step[-1] + 0.5), integer=True, grid=False)
    y = d.Axis("ids received", range=(0, 1.08 * max(slowest.max(), 1)))
    return d.Panel("Load by batch", marks, x=x, y=y, note=note, hover_by="x")


def before_and_after(
    name: str, colour: str, loads: Sequence[tuple[float, np.ndarray]], y: d.Axis, rank: int
) -> list[d.Panel]:
    """`loads` has a score and the loads by rank, for before and for after."""
    y = replace(y, range=(0, 1.12 * max(own.max() for _, own in loads)))
    return [
        d.rank_bars(
            f"{when}: {times(score)}",
            {name: own.round()},
            rank=rank,
            colours={name: colour},
            y=y,
            wide=False,
        )
        for when, (score, own) in zip(("Before", "After"), loads, strict=True)
    ]
