"""What changes between two analyses of embedding loads."""

from collections.abc import Iterator

import pandas as pd

from shardviz.buckets.model.balance import imbalance, times
from shardviz.buckets.model.placement import moved_rows
from shardviz.buckets.report.frames import BucketData
from shardviz.errors import InputError
from shardviz.report import Comparison, Finding, Origin
from shardviz.text import byte_size, counted, listed, shorten


def compare_loads(before: BucketData, after: BucketData, origin: Origin) -> Comparison:
    """Frames: `imbalance` [table, before, after, ...], and `moves` as `Layout.moves` gives them.

    If either has a plan, two come before them with the most that one rank has: `lookups` by table,
    and `busiest` in each unit.
    """
    old, new = before.layout._placements, after.layout._placements
    names = [name for name in old if name in new]
    if not names:
        raise InputError(
            f"The reports share no table: one has {listed(old)}, the other {listed(new)}. "
            "Give the tables the same names."
        )
    moves = pd.concat([moved_rows(old[name], new[name]) for name in names], ignore_index=True)
    moved = (moves["rows"] * moves.pop("share")).groupby(moves["table"]).sum()
    moved = moved.reindex(names, fill_value=0).to_numpy()
    sizes = [
        min(one[name].table.rows or one[name].route.buckets for one in (old, new)) for name in names
    ]
    first, second = (one.summary.set_index("table").loc[names] for one in (before, after))
    table = pd.DataFrame(
        {
            "table": names,
            "before": first["imbalance"].to_numpy(),
            "after": second["imbalance"].to_numpy(),
            "rows_moved": [min(round(rows), size) for rows, size in zip(moved, sizes, strict=True)],
            "share_moved": moved / sizes,
        }
    ).sort_values("before", ascending=False, kind="stable", ignore_index=True)
    worlds = [f" on {counted(one.world_size, 'rank')}" for one in (before, after)]
    worlds = ["", ""] if worlds[0] == worlds[1] else worlds
    findings = list(_findings(table, sorted(old.keys() ^ new.keys())))
    if before.layout._is_planned or after.layout._is_planned:
        for side, own in (("sharding_before", old), ("sharding_after", new)):
            table[side] = [own[name].table.sharding or "row_wise" for name in table["table"]]
        frames = {"imbalance": table, "moves": moves}
        return _compare_plans(before, after, frames, worlds, origin, findings)
    headline = (
        f"The worst imbalance goes from {times(table['before'].max())}{worlds[0]} "
        f"to {times(table['after'].max())}{worlds[1]}"
    )
    return Comparison(
        headline,
        {"imbalance": table, "moves": moves},
        origin,
        findings=findings,
        title="Imbalance: the busiest rank's ids over the mean",
    )


def _compare_plans(
    before: BucketData,
    after: BucketData,
    frames: dict[str, pd.DataFrame],
    worlds: list[str],
    origin: Origin,
    findings: list[Finding],
) -> Comparison:
    in_bytes = before.unit == after.unit == "lookup_bytes"
    units = ["lookup_bytes", "output_bytes", "memory_bytes"] if in_bytes else ["ids"]
    busiest = pd.DataFrame(
        {
            "unit": [unit.replace("_", " ") for unit in units],
            "before": before.ranks[units].max().to_numpy(),
            "after": after.ranks[units].max().to_numpy(),
        }
    )

    peaks = (
        pd.Series(one.by_rank(units[0]).max(1), one.summary["table"]) for one in (before, after)
    )
    lookups = pd.concat(peaks, axis=1, join="inner", keys=["before", "after"])
    lookups = lookups.sort_values("before", ascending=False, kind="stable").reset_index()

    def side(data: BucketData, world: str) -> str:
        loads = data.by_rank(units[0])
        totals = loads.sum(0)
        rank = totals.argmax()
        load = byte_size(totals[rank]) if in_bytes else counted(int(totals[rank]), "id")
        name = shorten(data.layout.tables[loads[:, rank].argmax()].name)
        return f"{load}{world} ({times(float(imbalance(totals)))} its share, most for {name})"

    headline = f"The busiest rank's lookups go from {side(before, worlds[0])}"
    for data in (before, after):
        if data.assumption:
            findings.append(
                Finding("assumed-row-wise", "info", f"In one report: {data.assumption}")
            )
    if before.facts.rows != after.facts.rows:
        rows = f"{before.facts.rows:,} and {after.facts.rows:,} rows"
        message = f"The reports count {rows}, so compare their shares and not their sums."
        findings.append(Finding("unequal-rows", "info", message))
    return Comparison(
        f"{headline} to {side(after, worlds[1])}",
        {"lookups": lookups, "busiest": busiest, **frames},
        origin,
        findings=findings,
        title=f"The most {units[0].replace('_', ' ')} on one rank",
        unit="bytes" if in_bytes else "number",
        units={"imbalance": "number"},
    )


def _findings(table: pd.DataFrame, unmatched: list[str]) -> Iterator[Finding]:
    moving = table[table["rows_moved"] > 0]
    if len(moving):
        shares = listed(f"{row.share_moved:.0%} of {row.table}" for row in moving.itertuples())
        message = f"Rows change owner: {shares}. If the ids are the same, reshard as .moves lists."
        yield Finding("rows-move", "info", message)
    if unmatched:
        message = f"Only one report has {listed(unmatched)}; nothing of that is compared."
        yield Finding("unmatched-tables", "info", message)
