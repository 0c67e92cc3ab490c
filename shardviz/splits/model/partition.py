"""Which rank of the world holds a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardviz.errors import InputError, unknown
from shardviz.ids import Batch, Ids
from shardviz.ids.sets import distinct_rows, find, run_starts, where
from shardviz.splits.model.inputs import Listing, node_values

DEALS = ("slices", "src", "dst")

Book = dict[str, tuple[Tensor, Tensor]]  # by node type: ascending keys, and the rank of each


@dataclass(frozen=True, eq=False)
class Partition:
    """Rows go out in slices, or follow one end's node: to its rank in `book`, else to id % W."""

    world_size: int
    deal: str
    book: Book | None

    @classmethod
    def of(cls, world_size: int, deal: str | None, partition: Any) -> Partition:
        if deal is None:
            deal = "slices" if partition is None else "dst"
        if not isinstance(deal, str) or deal not in DEALS:
            raise unknown("deal", deal, DEALS)
        if partition is None:
            return cls(world_size, deal, None)
        if isinstance(partition, str) and partition in DEALS:
            raise InputError(f"partition= gives each node its rank. Write deal={partition!r}.")
        if deal == "slices":
            raise InputError("deal='slices' would ignore partition=. Choose 'src' or 'dst'.")
        listings = node_values(partition, "partition")
        return cls(world_size, deal, {one.types[0]: _page(one, world_size) for one in listings})

    def by_row(self, batch: Batch, rows: int) -> Tensor:
        """The rank whose slice has each row. Slice r starts at `rows * r // world_size`."""
        return ((batch.row_numbers() + batch.first_row + 1) * self.world_size - 1) // rows

    def by_node(self, batch: Batch, listing: Listing) -> Tensor:
        end = 0 if self.deal == "src" else len(listing.types) - 1
        ids, node_type = batch.columns[end], listing.types[end]
        keys = ids.keys.long()
        if self.book is None:
            wrap = (keys < 0) * (2**64 % self.world_size) if ids.unsigned else 0
            return (keys % self.world_size + wrap) % self.world_size
        if node_type not in self.book:
            raise unknown("node type in partition=:", node_type, self.book)
        known, ranks = (column.to(keys.device) for column in self.book[node_type])
        at, found = find(known, keys)
        if not found.all():
            raise InputError(
                f"partition= gives no rank to {node_type} {_first(ids, ~found)!r}. "
                "Give one to every node."
            )
        return ranks[at]


def _first(ids: Ids, mask: Tensor) -> Any:
    row = int(where(mask)[0])
    return ids[row : row + 1].spelled().item()


def _page(listing: Listing, world_size: int) -> tuple[Tensor, Tensor]:
    keys, ranks = [torch.empty(0, dtype=torch.int64)], [torch.empty(0, dtype=torch.int64)]
    for batch in listing.batches():
        nodes, values = batch.columns
        outside = (values.keys < 0) | (values.keys >= world_size) | values.is_text
        if outside.any():
            raise InputError(
                f"partition= names the rank {_first(values, outside)!r}, but the ranks are 0 to "
                f"{world_size - 1}. Pass world_size= to ask about a larger world."
            )
        keys.append(nodes.keys)
        ranks.append(values.keys)
    ascending, placed = distinct_rows(torch.cat(keys), torch.cat(ranks))
    if not run_starts(ascending).all():
        raise InputError("partition= gives a node two different ranks. List each node once.")
    return ascending, placed
