"""Tensors as bytes, and back, for collectives and for a cluster's calls. Neither way copies."""

import pickle
from typing import Any

import torch

from shardviz.collectives.groups import CPU, rank_device


def is_dense(value: Any) -> bool:
    """Whether this is a tensor whose bytes are its elements."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
    )


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in order as flat uint8; a view of it if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of under two elements counts as contiguous with any stride, which `view` refuses.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def from_bytes(
    data: torch.Tensor | pickle.PickleBuffer, dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    """The tensor whose `as_bytes` is `data`, on top of that same memory."""
    if 0 in shape:  # torch refuses to read an empty buffer
        return torch.empty(shape, dtype=dtype)
    if isinstance(data, torch.Tensor):
        return data.view(dtype).view(shape)
    return torch.frombuffer(data, dtype=dtype).view(shape).detach()


def reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """For a pickler: a dense tensor's own elements, as a buffer that may stay out of band.

    Torch's pickling copies the whole storage behind a view. A tensor that was on a GPU arrives on
    the receiving rank's device, and on the CPU of a process that is no rank.
    """
    data: Any = as_bytes(tensor.detach().cpu()).numpy()
    form = tensor.dtype, tuple(tensor.shape), tensor.requires_grad, tensor.is_cuda
    return _rebuild, (pickle.PickleBuffer(data), *form)


def _rebuild(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool, was_on_gpu: bool
) -> torch.Tensor:
    tensor = from_bytes(data, dtype, shape).to(rank_device() if was_on_gpu else CPU)
    return tensor.requires_grad_(requires_grad)
