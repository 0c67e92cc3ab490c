"""Ids in memory, as tensors."""

import warnings
from typing import Any

import numpy as np
import torch

from shardviz.errors import InputError


def id_tensor(ids: Any, name: str, *, keep_int32: bool = False) -> tuple[torch.Tensor, bool]:
    """A flat int64 tensor on the ids' own device, and whether they were unsigned 64-bit ones."""
    if isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64):
        values, unsigned = ids.reshape(-1), False
    else:
        from shardviz.io import as_ids

        column = as_ids(ids, name)
        if column.missing:
            raise InputError(f"{name} has {column.missing:,} missing values. Drop or fill them.")
        values, unsigned = integers(column.values, name), column.unsigned
        if isinstance(ids, torch.Tensor):
            values = values.to(ids.device)
    # An int32 is routed as 32 unsigned bits, so only ids that came as int32 may stay so.
    if not (keep_int32 and str(getattr(ids, "dtype", "")).endswith("int32")):
        values = values.long()
    return values.contiguous(), unsigned


def integers(values: Any, name: str) -> torch.Tensor:
    """The values of a column as a tensor that shares their memory, and must not be written to."""
    if not isinstance(values, np.ndarray):
        if not len(values):
            return torch.zeros(0, dtype=torch.int64)
        raise InputError(
            f"{name} holds text, such as {str(values[0])[:40]!r}, but embedding ids are integers. "
            "Turn them into the numbers that your model is given."
        )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Arrow's are read-only
        return torch.from_numpy(np.ascontiguousarray(values))


def shown_ids(ids: np.ndarray, unsigned: bool) -> np.ndarray:
    """Ids as the user wrote them."""
    return ids.view(np.uint64) if unsigned else ids


def empty(count: int, like: torch.Tensor, *, zeroed: bool = False) -> torch.Tensor:
    """A new flat tensor. On a CPU it is numpy's memory, whose huge pages fill several times faster."""
    if like.device.type != "cpu" or count < 2**16:
        return like.new_zeros(count) if zeroed else like.new_empty(count)
    allocate = np.zeros if zeroed else np.empty
    return torch.from_numpy(allocate(count * like.element_size(), np.uint8)).view(like.dtype)
