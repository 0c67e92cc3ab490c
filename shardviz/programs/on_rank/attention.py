"""Attention as a GPU's op, on the CPU.

DTensor, context parallelism and checkpointing policies know flash attention by the GPU's name only.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardviz.programs.torch import internals
from shardviz.programs.torch.patches import Patches

aten = torch.ops.aten


def as_on_gpus(patches: Patches, was_gpu_asked: Callable[[], bool]) -> None:
    def attend(
        run: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        fits = attn_mask is None and query.ndim == 4 and query.shape[-1] == value.shape[-1]
        fits = fits and query.is_cpu and query.shape[0] == key.shape[0] and query.numel() > 0
        if not fits or not (was_gpu_asked() or isinstance(query, DTensor)):
            return run(query, key, value, attn_mask, dropout_p, is_causal, **options)
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            query, key, value = (one.to(dtype) for one in (query, key, value))
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=options.get("scale"))[0]

    patches.wrap(torch.nn.functional, "scaled_dot_product_attention", attend)
    kernels = patches.enter_context(internals.scoped_library("aten", "IMPL"))
    kernels.impl("_scaled_dot_product_flash_attention", _forward, "CPU")
    kernels.impl("_scaled_dot_product_flash_attention_backward", _backward, "CPU")


def _forward(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """The CPU's kernel has no dropout."""
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    result, sums = attend(*map(_dense, (query, key, value)), 0.0, is_causal, scale=scale)
    state, unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    lengths = query.shape[2], key.shape[2]
    return result, sums.contiguous(), None, None, *lengths, state, unused, query.new_empty(0)


def _backward(*args: Any, scale: float | None = None) -> Any:
    tensors, is_causal = args[:6], args[11]
    attend = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return attend(*map(_dense, tensors), 0.0, is_causal, scale=scale)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
