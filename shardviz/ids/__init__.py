"""One id column, one batch, one share of an input: what buckets and splits both read.

>>> from shardviz import io
>>> from shardviz.ids import Ids, MemoryShare, ReaderShare
>>> whole = MemoryShare([Ids.of(["a", "b", "c"], "src"), Ids.of([7, 8, 9], "dst")])
>>> [batch] = whole.part(1, 2).batches()
>>> batch.first_row, batch.rows, [column.spelled().tolist() for column in batch.columns]
(1, 2, [['b', 'c'], [8, 9]])
>>> rows = io.open_rows({"user": [1, 2], "items": [[5, 6], None]})
>>> [batch] = ReaderShare(rows, ["user", "items"]).batches()
>>> batch.columns[1].lengths.tolist(), batch.missing
([2, 0], 1)
>>> [column.spelled().tolist() for column in batch.flattened().columns]
[[1, 1], [5, 6]]

A subject opens its input as a `Share` of all rows, and sends each rank `share.part(rank, size)`.
The rank streams `share.batches()`. Each `Batch` holds one `Ids` for each column, in order.

- `column`: `Ids`, a tensor on any device or Arrow strings, with or without lengths.
- `batch`: `Batch`, the columns of some consecutive rows.
- `share`: `Share`, held in memory (`MemoryShare`) or read through `io` (`ReaderShare`).
- `sets`: set operations on keys, and `DistinctBuffer`, which keeps each row once.

Integer ids are not copied on the way, so they may be the user's own memory: never write to them.
"""

from shardviz.ids.batch import Batch
from shardviz.ids.column import Ids
from shardviz.ids.share import MemoryShare, ReaderShare, Share, share_bounds

__all__ = ["Batch", "Ids", "MemoryShare", "ReaderShare", "Share", "share_bounds"]
