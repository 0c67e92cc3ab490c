"""Which ranks hold a table's shards, under any of TorchRec's sharding types.

Every type is a grid: rows are split into *blocks* by a `Route`, and columns into *slices*. An id
goes to its block's shard in every slice. A data-parallel table is whole on every rank instead.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from shardviz.buckets.model.routes import Route
from shardviz.buckets.model.tables import BITS, Table, ceil_div
from shardviz.errors import InputError
from shardviz.text import counted, name_ranks

EVERY_RANK = -1  # stands for a rank where a data-parallel table has no single one


@dataclass(frozen=True)
class TablePlacement:
    """Invariant: all ranks exist, and where a type needs whole hosts, it has them."""

    table: Table
    world_size: int
    ranks_per_host: int | None = None
    by_boundaries: bool = False  # see `Route`

    def __post_init__(self) -> None:
        try:
            self._check_ranks()
            self._check_hosts()
            self._check_widths()
        except InputError as error:
            raise InputError(f"Table {self.table.name!r} {error}") from None
        self.route  # noqa: B018  (it has checks of its own)

    def _check_ranks(self) -> None:
        table, world = self.table, self.world_size
        if table.ranks is None:
            return
        on_all = table.is_row_wise or self.is_replicated
        if max(table.ranks) >= world or (on_all and table.ranks != tuple(range(world))):
            raise InputError(
                f"is {table.sharding} on {name_ranks(set(table.ranks))}, but the world has "
                f"{counted(world, 'rank')}. Pass the world_size that the plan was made for, or "
                "plan again."
            )

    def _check_hosts(self) -> None:
        table, size = self.table, self.ranks_per_host
        ranks = table.ranks or ()
        if table.sharding == "table_column_wise" and size and len({r // size for r in ranks}) > 1:
            raise InputError(
                f"is table_column_wise on {name_ranks(set(ranks))}, which are not on one host of "
                f"{size}. Use column_wise, or correct ranks_per_host."
            )
        if table.sharding not in ("table_row_wise", "grid_shard"):
            return
        blocks = self.blocks
        firsts = [rank - rank % blocks for rank in ranks[::blocks]]
        hosts = tuple(first + place for first in firsts for place in range(blocks))
        if ranks != hosts or self.world_size % blocks or size not in (None, blocks):
            raise InputError(
                f"is {table.sharding} on {name_ranks(set(ranks))}, but that type takes whole hosts "
                f"in rank order, and {self.world_size:,} ranks are taken as hosts of "
                f"{size or blocks}. Correct its ranks, world_size or ranks_per_host."
            )

    def _check_widths(self) -> None:
        dim, columns, slices = self.table.dim, self.table.columns, len(self.holders)
        if len(columns) != slices if columns else dim and dim % slices:
            given = f"columns={list(columns)}" if columns else f"dim={dim} does not divide evenly"
            raise InputError(
                f"has {counted(slices, 'column slice')} by its ranks, but {given}. "
                "Give each slice's width in columns=."
            )

    @property
    def is_replicated(self) -> bool:
        return self.table.sharding == "data_parallel"

    @cached_property
    def blocks(self) -> int:
        """Into how many the rows are split."""
        table = self.table
        if table.sharding == "table_row_wise":
            return len(table.ranks or ())
        if table.sharding != "grid_shard":
            return self.world_size if table.is_row_wise else 1
        if table.columns:
            return ceil_div(len(table.ranks or ()), len(table.columns))
        if self.ranks_per_host is None:
            raise InputError("is grid_shard, which needs ranks_per_host= to find its slices.")
        return self.ranks_per_host

    @cached_property
    def route(self) -> Route:
        return Route(self.table, self.blocks, self.by_boundaries)

    @cached_property
    def holders(self) -> np.ndarray:
        """The rank of each shard, as [slice, block]."""
        if self.is_replicated:
            return np.array([[EVERY_RANK]])
        return np.array(self.table.ranks or np.arange(self.world_size)).reshape(-1, self.blocks)

    @cached_property
    def widths(self) -> np.ndarray:
        """The columns of each slice; NaN for a table without a `dim`."""
        slices = len(self.holders)
        equal = np.full(slices, (self.table.dim or np.nan) / slices)
        return np.array(self.table.columns, float) if self.table.columns else equal

    @property
    def row_bytes(self) -> np.ndarray:
        """Of each slice: what one lookup reads."""
        return np.ceil(self.widths * BITS[self.table.dtype] / 8)

    @cached_property
    def slots(self) -> np.ndarray | None:
        """Each block's, in a managed table that has a fixed number."""
        slots, route = self.table.slots, self.route
        if slots is None:
            return None
        ends = route.rank_buckets.cumsum() * ceil_div(slots, route.buckets)
        return np.diff(np.minimum(ends, slots), prepend=0)

    @property
    def stored_rows(self) -> np.ndarray | None:
        """The rows that each block keeps in memory; None if it keeps those that it has met."""
        return np.diff(self.route.edges) if self.table.kind == "ordinary" else self.slots

    def held(self, by_block: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Add up by rank what each block has, along the last dim, times each slice's weight."""
        if weights is None:
            weights = np.ones(len(self.holders), np.int64)
        result = np.zeros(
            (*by_block.shape[:-1], self.world_size), (by_block[:0] * weights[0]).dtype
        )
        if self.is_replicated:
            return result + by_block * weights[0]
        for ranks, weight in zip(self.holders, weights, strict=True):
            result[..., ranks] += by_block * weight
        return result

    def received(self, by_block: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """`held`, for lookups: replicas share them evenly."""
        result = self.held(by_block, weights)
        return result / self.world_size if self.is_replicated else result

    def outputs(self, ids: np.ndarray, samples: float) -> np.ndarray:
        """The numbers that each rank's lookups give out, from ids by block.

        A pooled shard gives a partial sum for every sample, even if it has no rows.
        """
        return self.received(
            np.full(self.blocks, samples) if self.table.pooled else ids, self.widths
        )

    def block_on(self, rank: int) -> int | None:
        """The block that a rank holds, if any."""
        blocks = np.nonzero((self.holders == rank) | (self.holders == EVERY_RANK))[1]
        return int(blocks[0]) if len(blocks) else None


def moved_rows(before: TablePlacement, after: TablePlacement) -> pd.DataFrame:
    """Of the rows that both have, the runs whose owners differ. `share` is of a run's columns."""
    old, new = (
        route.edges if route.table.rows else np.append(0, route.rank_buckets.cumsum())
        for route in (before.route, after.route)
    )
    edges = np.unique(np.minimum(np.append(old, new), min(old[-1], new[-1])))
    sides = [_column_edges(one) for one in (before, after)]
    columns = np.unique(np.concatenate(sides).round(12))
    middles = (columns[:-1] + columns[1:]) / 2
    source, target = (
        one.holders[np.searchsorted(side, middles) - 1][
            :, np.searchsorted(rows, edges[:-1], side="right") - 1
        ].T.ravel()
        for one, side, rows in zip((before, after), sides, (old, new), strict=True)
    )
    runs = pd.DataFrame(
        {
            "table": before.table.name,
            "first_row": edges[:-1].repeat(len(middles)),
            "rows": np.diff(edges).repeat(len(middles)),
            "source": source,
            "target": target,
            "share": np.tile(np.diff(columns), len(edges) - 1),
        }
    )
    return runs[(source != target) & (source != EVERY_RANK)]


def _column_edges(placement: TablePlacement) -> np.ndarray:
    widths = np.nan_to_num(placement.widths, nan=1)
    return np.append(0, widths.cumsum() / widths.sum())
