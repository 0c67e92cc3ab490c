"""Sending a batch to the ranks that own its ids."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardviz.buckets.model.bucketizing import Bucketized, checked_batch, sort_batch
from shardviz.buckets.model.layout import Layout
from shardviz.collectives import all_gather, exchange, own_gpu, rank_and_size, together
from shardviz.collectives.groups import Group
from shardviz.collectives.tensors import allocate
from shardviz.errors import InputError


@dataclass(frozen=True, eq=False)
class Received:
    """A rank's share of every batch, in the order (feature, source rank, sample)."""

    lengths: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None
    positions: torch.Tensor | None
    permute: torch.Tensor | None  # of the batch that this rank sent, as `bucketize` gives it
    batch_sizes: list[list[int]]  # by feature, then source rank


def input_dist(
    lengths: Any,
    ids: Any = None,
    layout: Layout | None = None,
    group: Group = None,
    *,
    weights: Any = None,
    batch_sizes: Sequence[int] | None = None,
    positions: bool = False,
    permute: bool = False,
) -> Received:
    """On every rank: bucketize this rank's batch and exchange it, as TorchRec's row-wise sharding.

    >>> layout = sv.buckets.Layout([sv.buckets.Table("item", rows=10)], world_size=1)
    >>> sv.buckets.input_dist([2, 1], [7, 1, 5], layout).ids
    tensor([7, 1, 5])

    The arguments are those of `bucketize`. Batch sizes may differ between ranks, and may be 0.
    Bad input on one rank raises on all of them.
    """
    size = rank_and_size(group)[1]
    with together(group, (ids, lengths)):
        batch, layout = checked_batch(lengths, ids, layout, weights, batch_sizes)
        if layout.world_size != size:
            raise InputError(
                f"The layout is for {layout.world_size} ranks, but the group has {size}. "
                f"Use Layout(tables, world_size={size})."
            )
        sent = sort_batch(batch, layout, positions, permute)
    with own_gpu(group, sent.ids):
        _require_agreement(sent, layout, group)

    by_feature = sent.lengths.view(size, len(batch.lengths)).split(batch.batch_sizes, dim=1)
    sums = [part.sum(1, dtype=part.dtype) for part in by_feature]
    ids_out = torch.stack(sums, 1).cpu().long()
    samples_out = torch.tensor(batch.batch_sizes, device="cpu").expand(size, -1)
    ones = [1] * size
    with own_gpu(group, sent.ids):
        sizes_in = exchange(torch.stack([samples_out, ids_out], 1), ones, group, ones)[0]
    samples = samples_out.numpy(), sizes_in[:, 0].numpy()
    counts = ids_out.numpy(), sizes_in[:, 1].numpy()
    return Received(
        _deliver(sent.lengths, *samples, group),
        _deliver(sent.ids, *counts, group),
        None if sent.weights is None else _deliver(sent.weights, *counts, group),
        None if sent.positions is None else _deliver(sent.positions, *counts, group),
        sent.permute,
        samples[1].T.tolist(),
    )


def _require_agreement(sent: Bucketized, layout: Layout, group: Group) -> None:
    """Ranks that differ in these would misread each other's bytes, or wait for ever."""
    parts = {name: getattr(sent, name) for name in ("lengths", "ids", "weights", "positions")}
    forms = [
        f"{name} as {part.dtype}{list(part.shape[1:]) or ''}"
        for name, part in parts.items()
        if part is not None
    ]
    mark = zlib.crc32(layout._arrays.starts.data, zlib.crc32(layout._arrays.numbers.data))
    calls = all_gather(f"{', '.join(forms)} (layout {mark:08x})", group)
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise InputError(
                f"The ranks disagree: rank 0 sends {calls[0]}, and rank {rank} {call}. "
                "Give every rank the same layout, dtypes and options."
            )


def _deliver(
    values: torch.Tensor, sent: np.ndarray, received: np.ndarray, group: Group
) -> torch.Tensor:
    """Exchange runs of the sizes `[rank, feature]`, and put those received in feature order."""
    values = exchange(values, sent.sum(1), group, received.sum(1))[0]
    if 1 in received.shape:
        return values
    runs = values.split(received.ravel().tolist())
    order = np.arange(received.size).reshape(received.shape).T.ravel().tolist()
    result = allocate(values.shape, values.dtype, values.device)
    return torch.cat([runs[index] for index in order], out=result)
