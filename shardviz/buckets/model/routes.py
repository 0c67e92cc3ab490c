"""The rule that sends one table's ids to ranks, as numbers that every kernel reads.

Each id falls in one *cell*. Cell b, below the bucket count B, is bucket b. Cell B + r holds the ids
outside the table's rows that end up on rank r. Counting cells therefore gives the loads of buckets
and ranks, and the ids that are out of range, at once.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from shardviz.buckets.model.tables import Table, ceil_div
from shardviz.errors import InputError

_SIGN = -(2**63)


@dataclass(frozen=True)
class Route:
    """Invariant: every rank owns a run of whole buckets, in rank order, and at least one.

    Its world is the ranks that the table's rows are split over, counted from 0: all of them for a
    row-wise table, and otherwise a host's or just one. `TablePlacement` says which ranks those are.
    """

    table: Table
    world_size: int
    by_boundaries: bool = False  # some table of its distribution has uneven buckets

    def __post_init__(self) -> None:
        table, world = self.table, self.world_size
        if self.buckets < world:
            raise InputError(
                f"Table {table.name!r} has {table.buckets} buckets, fewer than the {world} ranks, "
                f"and each rank must own at least one. Give it buckets={world} or a multiple."
            )
        if table.boundaries is not None and len(table.boundaries) != world + 1:
            raise InputError(
                f"Table {table.name!r} has boundaries for {len(table.boundaries) - 1} ranks, "
                f"not {world}. Fit them again for this world size, or leave them out."
            )

    @property
    def is_managed(self) -> bool:
        return self.table.kind == "managed"

    @property
    def buckets(self) -> int:
        # Only the row-wise input distribution knows of buckets.
        return (self.table.is_row_wise and self.table.buckets) or self.world_size

    @property
    def bucket_rows(self) -> int:
        return ceil_div(self.table.rows, self.buckets)

    @property
    def limit(self) -> int:
        """The last boundary. Ids from here on fall back to a modulo."""
        return self.table.rows if self.table.boundaries else self.bucket_rows * self.buckets

    @property
    def wraps(self) -> bool:
        """Whether the fallback is the owner of bucket `id % buckets`, not rank `id % W`."""
        return self.is_managed and not (self.by_boundaries and self.table.rows)

    @cached_property
    def rank_buckets(self) -> np.ndarray:
        """How many buckets each rank owns."""
        each, extra = divmod(self.buckets, self.world_size)
        return each + (np.arange(self.world_size) < extra)

    @cached_property
    def owners(self) -> np.ndarray:
        """The rank of each cell."""
        ranks = np.arange(self.world_size, dtype=np.uint16)
        return np.concatenate([ranks.repeat(self.rank_buckets), ranks])

    @cached_property
    def starts(self) -> np.ndarray:
        """Each rank's first row, and then `limit`."""
        if self.table.boundaries:
            return np.array(self.table.boundaries, dtype=np.uint64)
        firsts = np.concatenate([[0], self.rank_buckets.cumsum()]).astype(np.uint64)
        return firsts * np.uint64(self.bucket_rows)

    @cached_property
    def edges(self) -> np.ndarray:
        """`starts`, clipped to the rows that exist."""
        return np.minimum(self.starts, np.uint64(self.table.rows)).astype(np.int64)

    @cached_property
    def numbers(self) -> np.ndarray:
        """In the order that `kernels.inputs` names."""
        table, size = self.table, max(self.bucket_rows, 1)
        sizes = [table.rows, self.limit, size, self.buckets, self.world_size]
        flags = [self.wraps, self.is_managed, table.boundaries is not None]
        return np.array(sizes + flags, dtype=np.uint64)

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The route as a kernel takes it."""
        return self.numbers, self.starts, self.owners

    def by_rank(self, cells: np.ndarray) -> np.ndarray:
        """Add up a count for each cell into one for each rank."""
        firsts = self.rank_buckets.cumsum() - self.rank_buckets
        return np.add.reduceat(cells[: self.buckets], firsts) + cells[self.buckets :]

    def cells(self, ids: torch.Tensor) -> torch.Tensor:
        """The cell of each int64 id, in plain torch on the ids' device."""
        bucket_of_rest = unsigned_divmod(ids, self.buckets)[1]
        if not self.table.rows:
            return bucket_of_rest
        if self.wraps:
            fallback = self.ranks(bucket_of_rest)
        else:
            fallback = unsigned_divmod(ids, self.world_size)[1]
        if self.table.boundaries:
            bucket = torch.bucketize(ids, _beside(self.edges[1:], ids), right=True)
        else:
            bucket = unsigned_divmod(ids, self.bucket_rows)[0]
        routed = self._below_limit(ids)
        rank = torch.where(routed, self.ranks(torch.where(routed, bucket, 0)), fallback)
        return torch.where((ids >= 0) & (ids < self.table.rows), bucket, self.buckets + rank)

    def ranks(self, cells: torch.Tensor) -> torch.Tensor:
        return _beside(self.owners, cells)[cells]

    def local_ids(self, ids: torch.Tensor, ranks: torch.Tensor) -> torch.Tensor:
        """What each int64 id becomes on its rank."""
        if self.is_managed:
            return ids
        offset = ids - _beside(self.starts, ids)[ranks]
        return torch.where(self._below_limit(ids), offset, unsigned_divmod(ids, self.world_size)[0])

    def _below_limit(self, ids: torch.Tensor) -> torch.Tensor:
        # Flipping the top bit makes a signed comparison an unsigned one.
        return (ids ^ _SIGN) < self.limit + _SIGN


def unsigned_divmod(ids: torch.Tensor, divisor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Divide int64 ids read as unsigned, which torch cannot do by itself."""
    quotient = ((ids >> 1) & ~_SIGN) // divisor * 2
    rest = ids - quotient * divisor
    over = ((rest < 0) | (rest >= divisor)).long()
    return quotient + over, rest - over * divisor


def _beside(values: np.ndarray, tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(tensor.device)
