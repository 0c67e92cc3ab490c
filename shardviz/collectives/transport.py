"""Moving tensors of uneven size between ranks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from shardviz.collectives.groups import Group, own_gpu, rank_and_size, wire_device
from shardviz.collectives.tensors import allocate, as_bytes

# What gloo and NCCL both take. Other dtypes travel as bytes.
NATIVE_DTYPES = frozenset(
    {torch.uint8, torch.int8, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
# Up to this many bytes from each rank, one padded collective beats one broadcast for each.
MOST_PADDED = 1 << 16

Counts = Sequence[int] | np.ndarray | torch.Tensor


def gather_equal(data: torch.Tensor, group: Group, size: int) -> torch.Tensor:
    """Every rank's flat `data`, all of one length, as the rows of a matrix."""
    rows = data.new_empty((size, len(data)))
    if data.is_cpu:  # gloo's all-gather goes round a ring; its all-to-all takes a single hop
        dist.all_to_all_single(rows, data.expand(size, -1).contiguous(), group=group)
    else:
        dist.all_gather(list(rows), data, group=group)
    return rows


def gather_bytes(data: torch.Tensor, lengths: Sequence[int], group: Group) -> list[torch.Tensor]:
    """Every rank's bytes, whose `lengths` all ranks know."""
    rank, size = rank_and_size(group)
    if max(lengths) <= MOST_PADDED:
        padded = data.new_zeros(max(lengths))
        padded[: len(data)] = data
        rows = gather_equal(padded, group, size)
        return [rows[source, :length].clone() for source, length in enumerate(lengths)]
    parts = [
        data if source == rank else allocate([length], torch.uint8, data.device)
        for source, length in enumerate(lengths)
    ]
    sends = [
        dist.broadcast(part, group=group, group_src=source, async_op=True)
        for source, part in enumerate(parts)
        if len(part)
    ]
    for send in sends:
        send.wait()
    return parts


def exchange(
    tensor: torch.Tensor,
    send_counts: Counts,
    group: Group = None,
    recv_counts: Counts | None = None,
) -> tuple[torch.Tensor, list[int]]:
    """Send the next `send_counts[r]` rows to each rank r; give the rows received and their counts.

    Knowing `recv_counts` saves one collective. A world of one gets `tensor` itself back.
    """
    sent = _as_list(send_counts)
    if rank_and_size(group)[1] == 1:
        return tensor, sent
    with own_gpu(group, tensor):
        received = _swap_counts(sent, group) if recv_counts is None else _as_list(recv_counts)
    source = tensor.detach().to(wire_device(group, tensor.device)).contiguous()
    target = allocate((sum(received), *source.shape[1:]), source.dtype, source.device)
    if source.dtype in NATIVE_DTYPES:
        dist.all_to_all_single(target, source, received, sent, group=group)
    else:
        width = math.prod(source.shape[1:]) * source.dtype.itemsize
        taken, given = ([count * width for count in counts] for counts in (received, sent))
        dist.all_to_all_single(as_bytes(target), as_bytes(source), taken, given, group=group)
    return target.to(tensor.device), received


def _as_list(counts: Counts) -> list[int]:
    return counts.tolist() if isinstance(counts, np.ndarray | torch.Tensor) else [*map(int, counts)]


def _swap_counts(sent: list[int], group: Group) -> list[int]:
    mine = torch.tensor(sent, dtype=torch.int64, device=wire_device(group))
    theirs = torch.empty_like(mine)
    dist.all_to_all_single(theirs, mine, group=group)
    return theirs.tolist()
