"""Tensors and meshes, described without running any op."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardviz.programs.pytorch import internals
from shardviz.programs.pytorch.entries import Facts


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def size_of(*values: Any) -> int:
    return sum(one.numel() * one.dtype.itemsize for one in tensors_in(values))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def written(placements: Sequence[Any]) -> str:
    """Placements as users type them: "[Shard(0), Replicate()]"."""
    words = (
        f"Partial({one.reduce_op})" if one.is_partial() else repr(one).replace("(dim=", "(")
        for one in placements
    )
    return f"[{', '.join(words)}]"


def facts_of(tensor: torch.Tensor) -> Facts:
    if tensor.is_nested:  # it has no one shape
        return Facts(dtype=dtype_name(tensor.dtype))
    placements = written(tensor.placements) if isinstance(tensor, DTensor) else ""
    sizes = size_of(tensor), size_of(internals.tile(tensor))
    return Facts(tuple(tensor.shape), dtype_name(tensor.dtype), placements, *sizes)


def axis_names(mesh: Any) -> tuple[str, ...]:
    return mesh.mesh_dim_names or tuple(f"dim_{index}" for index in range(mesh.ndim))


def uneven_heads(name: str, args: Sequence[Any]) -> tuple[int, tuple[str, ...], int] | None:
    """The (heads, axes, ways) of a reshape or an attention whose heads its axes do not divide."""
    tensor = args[0] if args else None
    if not isinstance(tensor, DTensor):
        return None
    if name in ("aten.view", "aten._unsafe_view", "aten.reshape"):
        heads = _leading_parts(tensor.shape, args[1]) if isinstance(args[1], Sequence) else {}
    elif name.startswith("aten._scaled_dot_product"):
        heads = {1: tensor.shape[1]}
    else:
        return None
    mesh = tensor.device_mesh
    for dim, parts in heads.items():
        over = [axis for axis, one in enumerate(tensor.placements) if one.is_shard(dim)]
        ways = math.prod(mesh.size(axis) for axis in over)
        if parts % ways:
            return parts, tuple(axis_names(mesh)[axis] for axis in over), ways
    return None


def _leading_parts(shape: Sequence[int], target: Sequence[int]) -> dict[int, int]:
    """For each dim that a reshape cuts up, the size of its first piece."""
    known = math.prod(size for size in target if size != -1) or 1
    sizes = [math.prod(shape) // known if size == -1 else size for size in target]
    starting_at = {math.prod(sizes[:dim]): size for dim, size in enumerate(sizes) if size > 1}
    firsts = {dim: starting_at.get(math.prod(shape[:dim])) for dim in range(len(shape))}
    return {
        dim: first
        for dim, first in firsts.items()
        if first and first < shape[dim] and shape[dim] % first == 0
    }
