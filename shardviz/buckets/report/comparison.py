"""What changes between two analyses of embedding loads."""

from collections.abc import Iterator

import pandas as pd

from shardviz.buckets.model.balance import times
from shardviz.buckets.model.layout import moved_rows
from shardviz.buckets.report.frames import BucketData
from shardviz.errors import InputError
from shardviz.report import Comparison, Finding, Origin
from shardviz.text import counted, listed


def compare_loads(before: BucketData, after: BucketData, origin: Origin) -> Comparison:
    """Frames: `imbalance` [table, before, after, ...], and `moves` as `Layout.moves` gives them."""
    old, new = before.layout._routes, after.layout._routes
    names = [name for name in old if name in new]
    if not names:
        raise InputError(
            f"The reports share no table: one has {listed(old)}, the other {listed(new)}. "
            "Give the tables the same names."
        )
    moves = pd.concat([moved_rows(old[name], new[name]) for name in names], ignore_index=True)
    moved = moves.groupby("table")["rows"].sum().reindex(names, fill_value=0).to_numpy()
    sizes = [min(one[name].table.rows or one[name].buckets for one in (old, new)) for name in names]
    first, second = (one.summary.set_index("table").loc[names] for one in (before, after))
    table = pd.DataFrame(
        {
            "table": names,
            "before": first["imbalance"].to_numpy(),
            "after": second["imbalance"].to_numpy(),
            "rows_moved": moved,
            "share_moved": moved / sizes,
        }
    ).sort_values("before", ascending=False, kind="stable", ignore_index=True)
    worlds = [f" on {counted(one.world_size, 'rank')}" for one in (before, after)]
    worlds = ["", ""] if worlds[0] == worlds[1] else worlds
    headline = (
        f"The worst imbalance goes from {times(table['before'].max())}{worlds[0]} "
        f"to {times(table['after'].max())}{worlds[1]}"
    )
    return Comparison(
        headline,
        {"imbalance": table, "moves": moves},
        origin,
        findings=_findings(table, sorted(old.keys() ^ new.keys())),
        title="Imbalance: the busiest rank's ids over the mean",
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
