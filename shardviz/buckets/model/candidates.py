"""Candidate fixes for one table, and the remappings that spread its ids in stock TorchRec."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from shardviz.buckets.kernels.hashing import scramble
from shardviz.buckets.model.tables import MOST_BUCKETS, Table, ceil_div, with_buckets

_MOST_REMAPPED = 2**63 - 2**40  # leaves room below 2**63 for rounding and for spare rows


@dataclass(frozen=True)
class Remap:
    """Distributes ids over `ways` blocks, each of `block` rows and then `spare` rows for hot ids.

    Invariant: one-to-one. Ids that are outside the blocks stay outside them.
    """

    ways: int
    block: int
    hashed: bool
    spare: int = 0
    hot: Sequence[int] = ()  # in rising order
    hot_rows: Sequence[int] = ()

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        row = ids // self.ways
        way = ids - row * self.ways
        if self.hashed:
            way = (way + (scramble(row) >> 33)) % self.ways
        new = way * (self.block + self.spare) + row
        outside = (row < 0) | (row >= self.block)
        if outside.any():
            new = torch.where(outside, (row + self.spare * (row >= 0)) * self.ways + way, new)
        if not self.hot:
            return new
        hot, rows = ids.new_tensor(self.hot), ids.new_tensor(self.hot_rows)
        at = torch.searchsorted(hot, ids.contiguous()).clamp(max=len(hot) - 1)
        return torch.where(hot[at] == ids, rows[at], new)


@dataclass(frozen=True)
class CandidateFix:
    """A fix tried on one table. `loads[LATEST]` is of a fit that did not see the latest rows."""

    table: Table
    loads: np.ndarray = field(compare=False)
    remap: Remap | None = None
    replicated: Sequence[int] = ()
    # The lookups of the replicated rows, which `loads` spreads evenly over the table's blocks.
    local: np.ndarray | None = field(default=None, compare=False)


def even_buckets(buckets: int, world_size: int) -> int:
    """The next bucket count that the world size divides."""
    return min(ceil_div(buckets, world_size), MOST_BUCKETS // world_size) * world_size


def spread(table: Table, world_size: int, *, hashed: bool) -> tuple[Table, Remap]:
    """A remapping that distributes ids over the ranks, and the table that its ids need."""
    buckets = table.buckets and even_buckets(table.buckets, world_size)
    even = buckets or world_size
    if buckets and table.slots:
        table = with_buckets(table, buckets)
    if not table.rows:  # an unbounded table is routed by id % buckets
        return replace(table, buckets=buckets), Remap(even, 0, hashed)
    rows = ceil_div(min(table.rows, _MOST_REMAPPED), even) * even
    new = replace(table, rows=rows, buckets=buckets, boundaries=None)
    return new, Remap(world_size, rows // world_size, hashed)


def with_hot_ids(
    table: Table, remap: Remap, ids: Sequence[int], ranks: Sequence[int]
) -> tuple[Table, Remap]:
    """A `spread` in which each of `ids` has a spare row on a chosen rank."""
    taken, slots = [0] * remap.ways, []
    for rank in ranks:
        slots.append(taken[rank])
        taken[rank] += 1
    each = (table.buckets or remap.ways) // remap.ways  # buckets must stay equal
    spare = ceil_div(max(taken), each) * each
    width = remap.block + spare
    rows = {
        id_: rank * width + remap.block + slot
        for id_, rank, slot in zip(ids, ranks, slots, strict=True)
    }
    hot = sorted(rows)
    placed = replace(remap, spare=spare, hot=hot, hot_rows=[rows[id_] for id_ in hot])
    return replace(table, rows=width * remap.ways), placed
