"""Sorting a batch by the rank that owns each id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardviz.buckets.kernels.cpu_sorting import sort_on_cpu
from shardviz.buckets.kernels.inputs import Jagged
from shardviz.buckets.model import jagged
from shardviz.buckets.model.layout import Layout
from shardviz.compute import uses_triton
from shardviz.errors import InputError


@dataclass(frozen=True, eq=False)
class Bucketized:
    """A batch in the order (rank, feature, sample). What was not asked for is None."""

    lengths: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None
    positions: torch.Tensor | None  # each id's place in its original sample
    permute: torch.Tensor | None  # `ids[permute]` is the original order


def bucketize(
    lengths: Any,
    ids: Any = None,
    layout: Layout | None = None,
    *,
    weights: Any = None,
    batch_sizes: Sequence[int] | None = None,
    positions: bool = False,
    permute: bool = False,
    out: Bucketized | None = None,
) -> Bucketized:
    """Sort a batch by owning rank and make its ids local, exactly as FBGEMM does.

    >>> layout = sv.buckets.Layout([sv.buckets.Table("item", rows=10)], world_size=2)
    >>> batch = sv.buckets.bucketize([2, 1], [7, 1, 5], layout)
    >>> batch.lengths.tolist(), batch.ids.tolist()
    ([1, 0, 1, 1], [1, 2, 0])

    `lengths` runs over `layout.features`, then samples; `batch_sizes` gives each feature's number
    of samples where they differ. A `KeyedJaggedTensor` takes the place of lengths, ids, weights and
    batch sizes: `bucketize(batch, layout)`. The result is on the ids' device.

    In a loop, pass the last result as `out`. Its lengths and ids may then be written over, which
    saves the time of new memory.
    """
    batch, layout = checked_batch(lengths, ids, layout, weights, batch_sizes)
    if not isinstance(out, Bucketized | None):
        raise InputError(f"out={out!r:.80} is not a result of bucketize. Pass one, or None.")
    return sort_batch(batch, layout, positions, permute, out)


def checked_batch(
    lengths: Any, ids: Any, layout: Any, weights: Any, batch_sizes: Sequence[int] | None
) -> tuple[Jagged, Layout]:
    """The batch and layout of a call, in either of its two forms."""
    keyed = jagged.is_keyed(lengths)
    if keyed and layout is None:
        ids, layout = None, ids
    if not isinstance(layout, Layout):
        raise InputError(f"layout={layout!r:.80} is not a layout. Pass Layout(tables, world_size).")
    layout._require_row_wise()
    if not keyed:
        return jagged.from_parts(lengths, ids, layout.features, weights, batch_sizes), layout
    if not (ids is None and weights is None and batch_sizes is None):
        raise InputError(
            "A KeyedJaggedTensor holds its own ids, weights and batch sizes. Leave those out."
        )
    return jagged.from_keyed(lengths, layout.features), layout


def sort_batch(
    batch: Jagged, layout: Layout, positions: bool, permute: bool, out: Bucketized | None = None
) -> Bucketized:
    traced = positions or permute or batch.weights is not None
    if uses_triton(batch.ids):  # torch reuses a GPU's memory by itself
        from shardviz.buckets.kernels.gpu import sort_on_gpu

        lengths, ids, places = sort_on_gpu(batch, layout._arrays, traced)
    else:
        spare = () if out is None else (out.lengths, out.ids)
        lengths, ids, places = sort_on_cpu(batch, layout._arrays, traced, spare)

    def moved(values: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(values).index_copy_(0, places, values)

    return Bucketized(
        lengths,
        ids,
        None if batch.weights is None else moved(batch.weights),
        moved(_positions(batch)) if positions else None,
        places.to(ids.dtype) if permute else None,
    )


def _positions(batch: Jagged) -> torch.Tensor:
    count = len(batch.ids)
    firsts = batch.lengths.cumsum(0) - batch.lengths
    places = torch.arange(count, device=firsts.device)
    return (places - firsts.repeat_interleave(batch.lengths, output_size=count)).to(batch.ids.dtype)
