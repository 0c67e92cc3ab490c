"""Tables laid out over a world of ranks."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from shardviz.buckets.kernels import cpu
from shardviz.buckets.kernels.inputs import RouteArrays
from shardviz.buckets.model.jagged import id_tensor
from shardviz.buckets.model.routes import Route
from shardviz.buckets.model.tables import Table, as_list, as_table
from shardviz.checks import whole
from shardviz.compute import in_threads, spans
from shardviz.errors import InputError, unknown
from shardviz.ids import Ids
from shardviz.runtime.team import LARGEST_WORLD


@dataclass(frozen=True, init=False)
class Layout:
    """Which rank owns which rows of each table.

    >>> tables = [sv.buckets.Table("item", rows=10),
    ...           sv.buckets.Table("user", rows=100, buckets=10, kind="virtual")]
    >>> layout = sv.buckets.Layout(tables, world_size=4)
    >>> layout.num_buckets, layout.shard_rows("item"), layout.shard_rows("user")
    ((4, 10), (3, 3, 3, 1), (30, 30, 20, 20))

    `tables` may also hold TorchRec's `EmbeddingConfig` and `EmbeddingBagConfig`.
    """

    tables: tuple[Table, ...]
    world_size: int
    _routes: dict[str, Route] = field(repr=False, compare=False)

    def __init__(self, tables: Any, world_size: int) -> None:
        tables = tuple(as_table(table) for table in as_list(tables))
        world_size = whole("world_size", world_size, 1, LARGEST_WORLD)
        if not tables:
            raise InputError("There are no tables. Pass at least one sv.buckets.Table.")
        name, count = Counter(table.name for table in tables).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} tables are named {name!r}. Give each its own name.")
        # Managed tables have an input distribution of their own; the other kinds share one.
        uneven = {table.kind == "managed" for table in tables if (table.buckets or 0) % world_size}
        routes = {t.name: Route(t, world_size, (t.kind == "managed") in uneven) for t in tables}
        self.__dict__.update(tables=tables, world_size=world_size, _routes=routes)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The features of a batch, in order: each table's in turn."""
        return tuple(feature for table in self.tables for feature in table.features)

    @cached_property
    def num_buckets(self) -> tuple[int, ...]:
        """The bucket count of every feature; an ordinary feature's is the world size."""
        return tuple(route.buckets for route in self._feature_routes)

    def shard_rows(self, name: str) -> tuple[int, ...]:
        """How many rows of a table's id space each rank owns."""
        return tuple(np.diff(self._route(name).edges).tolist())

    def locate(self, name: str, ids: Any) -> pd.DataFrame:
        """Where ids go: `[id, bucket, rank, local_id]`. Outside the table's rows, bucket is -1.

        >>> sv.buckets.Layout([sv.buckets.Table("item", rows=10)], 4).locate("item", [4, 13])
           id  bucket  rank  local_id
        0   4       1     1         1
        1  13      -1     1         3
        """
        route = self._route(name)
        values, unsigned = id_tensor([ids] if np.isscalar(ids) else ids, "ids")
        values = values.cpu()
        cells = route.cells(values)
        ranks = route.ranks(cells)
        return pd.DataFrame(
            {
                "id": Ids(values, unsigned).spelled(),
                "bucket": torch.where(cells < route.buckets, cells, -1).numpy(),
                "rank": ranks.numpy(),
                "local_id": Ids(route.local_ids(values, ranks), unsigned).spelled(),
            }
        )

    def loads(self, name: str, ids: Any) -> np.ndarray:
        """How many of these ids each rank receives, counted in this process.

        >>> sv.buckets.Layout([sv.buckets.Table("item", rows=10)], 4).loads("item", [0, 1, 9])
        array([2, 0, 0, 1])
        """
        route = self._route(name)
        values = id_tensor(ids, "ids")[0]
        if values.device.type != "cpu":
            cells = torch.bincount(route.cells(values), minlength=len(route.owners))
            return route.by_rank(cells.cpu().numpy())
        words = cpu.words(values)

        def count(span: tuple[int, int]) -> np.ndarray:
            counts = np.zeros(self.world_size, np.int64)
            cpu.count_ranks(words[slice(*span)], *route.arrays, counts)
            return counts

        return np.sum(in_threads(count, spans(len(words))), axis=0)

    def moves(self, world_size: int) -> pd.DataFrame:
        """The runs of rows that change owner in another world size.

        >>> sv.buckets.Layout([sv.buckets.Table("item", rows=12)], 2).moves(3)
          table  first_row  rows  source  target
        0  item          4     2       0       1
        1  item          8     4       1       2

        An unbounded managed table has no rows, so its buckets are listed in their place.
        """
        other = Layout(self.tables, world_size)
        moves = [moved_rows(route, other._route(name)) for name, route in self._routes.items()]
        return pd.concat(moves, ignore_index=True)

    def _route(self, name: str) -> Route:
        if not isinstance(name, str) or name not in self._routes:
            raise unknown("table", name, self._routes)
        return self._routes[name]

    @cached_property
    def _feature_routes(self) -> list[Route]:
        return [route for route in self._routes.values() for _ in route.table.features]

    @cached_property
    def _arrays(self) -> RouteArrays:
        routes = self._feature_routes
        return RouteArrays(
            np.stack([route.numbers for route in routes]),
            np.stack([route.starts for route in routes]),
            np.concatenate([route.owners for route in routes]),
            np.cumsum([0, *(len(route.owners) for route in routes)]),
        )


def moved_rows(before: Route, after: Route) -> pd.DataFrame:
    """Of the rows that both have, the runs whose owners differ."""
    old, new = (
        route.edges if route.table.rows else np.append(0, route.rank_buckets.cumsum())
        for route in (before, after)
    )
    edges = np.unique(np.minimum(np.append(old, new), min(old[-1], new[-1])))
    runs = pd.DataFrame(
        {
            "table": before.table.name,
            "first_row": edges[:-1],
            "rows": np.diff(edges),
            "source": np.searchsorted(old, edges[:-1], side="right") - 1,
            "target": np.searchsorted(new, edges[:-1], side="right") - 1,
        }
    )
    return runs[runs["source"] != runs["target"]]
