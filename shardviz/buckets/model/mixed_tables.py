"""What a bucket list that names only the virtual features does to a mixed batch."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from shardviz.buckets.model.bucketizing import checked_batch
from shardviz.buckets.model.jagged import widened
from shardviz.buckets.model.layout import Layout
from shardviz.buckets.model.routes import Route
from shardviz.buckets.model.tables import Table, ceil_div


def mixed_table_fault(
    lengths: Any,
    ids: Any = None,
    layout: Layout | None = None,
    *,
    batch_sizes: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Route a batch by the right bucket list, and by one that leaves out the ordinary features.

    >>> tables = [sv.buckets.Table("item", rows=40),
    ...           sv.buckets.Table("user", rows=100, buckets=10, kind="virtual")]
    >>> fault = sv.buckets.mixed_table_fault([2, 1], [10, 39, 70], sv.buckets.Layout(tables, 4))
    >>> fault[["feature", "buckets", "takes", "outcome", "loads", "faulty_loads"]]
      feature  buckets  takes        outcome         loads  faulty_loads
    0    item        4     10    wrong count  [0, 1, 0, 1]  [1, 0, 0, 1]
    1    user       10   <NA>  list runs out  [0, 0, 1, 0]          None

    There is a row for each ordinary or virtual feature, and `misrouted` counts its ids that reach
    another rank or row. Where the list runs out, TorchRec raises an `IndexError`. It reads the list
    only if some count is no multiple of the world size, so until then the fault is hidden.
    """
    batch, layout = checked_batch(lengths, ids, layout, None, batch_sizes)
    features = zip(layout.features, layout._feature_routes, batch.by_feature(), strict=True)
    shared = [(name, route, own) for name, route, (_, own) in features if not route.is_managed]
    short = [route.buckets for _, route, _ in shared if route.table.kind == "virtual"]
    rows = [
        {"feature": name, "kind": route.table.kind, "buckets": route.buckets}
        | _effect(route, widened(own), short[index] if index < len(short) else None)
        for index, (name, route, own) in enumerate(shared)
    ]
    columns = "feature kind buckets takes outcome misrouted loads faulty_loads".split()  # noqa: SIM905
    return pd.DataFrame(rows, columns=columns).astype({"takes": "Int64", "misrouted": "Int64"})


def _effect(route: Route, ids: torch.Tensor, takes: int | None) -> dict[str, Any]:
    ranks = route.ranks(route.cells(ids))
    loads = ranks.bincount(minlength=route.world_size).tolist()
    effect = {"takes": takes, "loads": loads, "faulty_loads": loads, "misrouted": 0}
    if not route.by_boundaries:
        return effect | {"outcome": "list not read"}
    if takes is None:
        return effect | {"outcome": "list runs out", "faulty_loads": None, "misrouted": None}
    if takes == route.buckets:
        return effect | {"outcome": "right count"}
    rows = ceil_div(route.table.rows, takes) * takes
    wrong = Route(Table("wrong", rows, kind="virtual", buckets=takes), route.world_size)
    taken = wrong.ranks(wrong.cells(ids))
    misrouted = (taken != ranks) | (wrong.local_ids(ids, taken) != route.local_ids(ids, ranks))
    return effect | {
        "outcome": "wrong count",
        "faulty_loads": taken.bincount(minlength=route.world_size).tolist(),
        "misrouted": int(misrouted.sum()),
    }
