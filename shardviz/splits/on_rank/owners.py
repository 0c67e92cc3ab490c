"""Every key has one owner rank, where all that is said about it meets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from shardviz.collectives import all_gather, exchange, rank_and_size
from shardviz.collectives.groups import Group
from shardviz.splits.arrays import order, ranges, run_starts, where

ROUND = 1 << 20  # about how many rows an owner takes in at a time
SAMPLES = 32  # for each range of keys
MOST_LISTED = 400_000  # rows that all owners together send to the report, for each list


class Owners:
    """Ranges of keys, cut at sampled quantiles so that each owner gets about as many rows.

    Keys must be int64 and ascending. Rank 0 owns the least, and takes them in ascending rounds.
    """

    def __init__(self, group: Group, *keys: Tensor) -> None:
        self.group = group
        rank, self.size = rank_and_size(group)
        self.rows = sum(all_gather(sum(map(len, keys)), group))
        self.rounds = max(1, -(-self.rows // (ROUND * self.size)))
        parts = self.size * self.rounds
        step = max(1, self.rows // (parts * SAMPLES))
        # Staggered, or ranks with like keys would all sample the same few quantiles.
        mine = torch.cat([column[rank * step // self.size :: step] for column in keys])
        sample = torch.cat([*all_gather(mine, group), mine.new_zeros(1)]).sort().values
        self._cuts = sample[torch.arange(1, parts) * len(sample) // parts].to(mine.device)

    def deliver(self, keys: Tensor, *columns: Tensor) -> Iterator[list[Tensor]]:
        """Send rows to their keys' owners. Each round yields the columns that came, unsorted."""
        bounds = [0, *torch.searchsorted(keys, self._cuts).tolist(), len(keys)]
        slices = [slice(*pair) for pair in pairwise(bounds)]
        for turn in range(self.rounds):
            due = slices[turn :: self.rounds]
            counts, incoming, arrived = [one.stop - one.start for one in due], None, []
            for column in (keys, *columns):
                outgoing = torch.cat([column[one] for one in due])
                received, incoming = exchange(outgoing, counts, self.group, incoming)
                arrived.append(received)
            yield arrived

    def meet(self, keys: Sequence[Tensor], tags: Tensor) -> Iterator[Meeting]:
        """`deliver`, with the rows of each item (one key, or two for an edge) side by side."""
        for *columns, arrived_tags in self.deliver(*keys, tags):
            rows = order(*columns)
            yield Meeting([column[rows] for column in columns], arrived_tags[rows])


@dataclass(frozen=True, eq=False)
class Meeting:
    """Rows sorted by their `keys`. Equal keys make one item; a row's tag says what was said."""

    keys: list[Tensor]
    tags: Tensor

    @cached_property
    def _is_start(self) -> Tensor:
        return run_starts(*self.keys)

    @cached_property
    def starts(self) -> Tensor:
        """Each item's first row."""
        return where(self._is_start)

    @cached_property
    def item(self) -> Tensor:
        """Each row's item."""
        return self._is_start.cumsum(0).sub_(1)

    @cached_property
    def lengths(self) -> Tensor:
        """Each item's number of rows."""
        return self.starts.diff(append=self.starts.new_tensor([len(self.tags)]))

    def any(self, rows: Tensor) -> Tensor:
        """For each item, whether the mask is true in one of its rows."""
        found = torch.zeros_like(self.starts, dtype=torch.bool)
        return found.index_fill_(0, self.item[where(rows)], True)

    def masks(self, splits: Tensor, count: int) -> Tensor:
        """For each item, a bit for each of `count` splits that one of its rows names."""
        masks = torch.zeros_like(self.starts, dtype=torch.uint8 if count <= 8 else torch.int64)
        for split in range(count):
            masks |= self.any(splits == split).to(masks.dtype) << split
        return masks

    def rows_of(self, items: Tensor, room: int) -> Tensor:
        """All rows of the first items in the mask, stopping once `room` is used up."""
        chosen = where(items)
        lengths = self.lengths[chosen]
        fits = lengths.cumsum(0) - lengths < room
        return ranges(self.starts[chosen[fits]], lengths[fits])


def in_several(masks: Tensor) -> Tensor:
    """Which bit masks of splits have more than one bit."""
    return masks & (masks - 1) != 0
