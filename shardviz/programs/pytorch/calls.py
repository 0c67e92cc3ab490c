"""What each of torch's collective ops is, and what it moves."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardviz.programs.pytorch import internals
from shardviz.programs.pytorch.entries import Channel, Pieces
from shardviz.programs.pytorch.tensors import dtype_name, size_of, tensors_in

NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")

# By how an op's name starts, underscores aside. The first that fits counts.
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sharddimalltoall": "all_to_all",
    "broadcast": "broadcast",
    "scatter": "scatter",
    "gather": "gather",
    "reduce": "reduce",
    "barrier": "barrier",
    "monitoredbarrier": "barrier",
    "send": "send",
    "isend": "send",
    "recv": "recv",
    "irecv": "recv",
    "batchp2p": "batch",
}
_INPUTS = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensors", "tensor")
_OUTPUTS = ("output", "outputs", "output_tensor", "output_tensors", "output_lists")
_REDUCTIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_PAIRED = ""  # a send and its receive need only agree on their turn


class Call(NamedTuple):
    kind: str
    group: dist.ProcessGroup
    channel: Channel | None
    signature: str
    group_bytes: int
    tensor: torch.Tensor | None
    pieces: Pieces | None = None


def kind_of(op: Any) -> str | None:
    if op.namespace not in NAMESPACES:
        return None
    name = op.__name__.replace("_", "")
    return next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)


def channel_of(group: dist.ProcessGroup) -> Channel:
    return Channel(group.group_name, tuple(dist.get_process_group_ranks(group)))


def between(sender: int, receiver: int) -> Channel:
    return Channel("pair", (sender, receiver))


def calls_of(kind: str, arguments: dict[str, Any]) -> Iterator[Call]:
    """The calls that one op makes: one, unless it is a batch of sends and receives."""
    group = internals.group_of(arguments)
    if kind == "batch":
        batch = zip(arguments["op_list"], arguments["peer_list"], arguments["tensors"], strict=True)
        for name, peer, tensor in batch:
            yield _paired(name.removeprefix("i"), group, peer, [tensor])
        return
    inputs, outputs = (list(tensors_in(map(arguments.get, one))) for one in (_INPUTS, _OUTPUTS))
    if kind in ("send", "recv"):
        yield _paired(kind, group, arguments.get("dst", arguments.get("src")), inputs)
    elif kind == "barrier":
        yield Call(kind, group, channel_of(group), kind, 0, None)
    else:
        # Only the root of a scatter has inputs.
        given = outputs if kind == "scatter" else inputs
        channel = channel_of(group)
        signature = _signature(kind, arguments, given, outputs, channel)
        pieces = _pieces(arguments, given, outputs, group.size()) if kind == "all_to_all" else None
        if pieces:
            me = group.rank()  # too few sizes are torch's to refuse
            moved = group.size() * (sum(pieces.expected) - sum(pieces.expected[me : me + 1]))
        else:
            moved = _group_bytes(kind, given, outputs, group.size())
        yield Call(kind, group, channel, signature, moved, next(iter(given), None), pieces)


def _paired(
    kind: str, group: dist.ProcessGroup, peer: int | None, tensors: list[torch.Tensor]
) -> Call:
    """The bytes go with the send, since a receiver's buffer may be larger than the message."""
    if peer is None:
        return Call(kind, group, None, _PAIRED, 0, tensors[0])
    me, other = dist.get_rank(), dist.get_global_rank(group, peer)
    if kind == "send":
        return Call(kind, group, between(me, other), _PAIRED, size_of(tensors), tensors[0])
    return Call(kind, group, between(other, me), _PAIRED, 0, tensors[0])


def _signature(
    kind: str,
    arguments: dict[str, Any],
    given: list[torch.Tensor],
    outputs: list[torch.Tensor],
    channel: Channel,
) -> str:
    """Such as "reduce (sum) of 12 float32, root 0". It holds only what may not differ by rank."""
    reduction = arguments.get("reduce_op")
    if reduction is not None and not isinstance(reduction, str):
        reduction = _REDUCTIONS[reduction.op()]
    words = kind if reduction is None else f"{kind} ({reduction.lower()})"
    dtype = dtype_name(given[0].dtype) if given else "nothing"
    if kind == "all_to_all":
        return f"{words} of {dtype}"
    values = sum(one.numel() for one in given)
    if kind == "all_gather":  # the pieces of a list may differ
        whole = sum(one.numel() for one in outputs) or values * len(channel.members)
        return f"{words} into {whole:,} {dtype}"
    root = arguments.get("root_rank", arguments.get("src"))
    rooted = "" if root is None else f", root {channel.members[root]}"
    return f"{words} of {values:,} {dtype}{rooted}"


def _group_bytes(
    kind: str, given: list[torch.Tensor], outputs: list[torch.Tensor], ranks: int
) -> int:
    size = size_of(given)
    if kind == "all_reduce" and given[0].is_sparse:  # every rank gets every other's entries
        return ranks * (ranks - 1) * size_of(internals.sparse_parts(given[0]))
    if kind == "all_reduce":
        return 2 * (ranks - 1) * size
    if kind == "all_gather":
        return ranks * (size_of(outputs) - size if outputs else (ranks - 1) * size)
    return (ranks - 1) * size


def _pieces(
    arguments: dict[str, Any], given: list[torch.Tensor], outputs: list[torch.Tensor], ranks: int
) -> Pieces:
    def cut(tensors: list[torch.Tensor], rows: list[int] | None) -> tuple[int, ...]:
        if len(tensors) > 1:
            return tuple(map(size_of, tensors))
        if not rows:
            return (size_of(tensors) // ranks,) * ranks
        row_bytes = tensors[0].shape[1:].numel() * tensors[0].dtype.itemsize
        return tuple(count * row_bytes for count in rows)

    sent = cut(given, arguments.get("input_split_sizes"))
    return Pieces(sent, cut(outputs or given, arguments.get("output_split_sizes")))
