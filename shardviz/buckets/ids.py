"""Ids in memory, as tensors."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

from shardviz import io
from shardviz.errors import InputError


def id_tensor(ids: Any, name: str, *, keep_int32: bool = False) -> tuple[torch.Tensor, bool]:
    """A flat int64 tensor on the ids' own device, and whether they were unsigned 64-bit ones."""
    if isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64):
        values, unsigned = ids.reshape(-1), False
    else:
        column = io.as_ids(ids, name).complete(name)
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


def widened(ids: torch.Tensor) -> torch.Tensor:
    """A batch's ids as int64. An int32 is read as 32 unsigned bits, as FBGEMM reads it."""
    return ids.long() & 0xFFFFFFFF if ids.dtype == torch.int32 else ids


def mapped(ids: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Map flat int64 ids, and give them back in their own shape and container."""
    if isinstance(ids, torch.Tensor):
        return function(id_tensor(ids, "ids")[0]).view(ids.shape)
    column = io.as_ids(ids, "ids").complete("ids")
    values = function(integers(column.values, "ids").long()).numpy()
    if getattr(ids, "ndim", 1) == 2:
        return values.reshape(ids.shape)
    if column.lengths is not None:
        lists = np.split(values, column.lengths.cumsum()[:-1])
        values = np.fromiter(lists, object, len(column.lengths))
    return pd.Series(values, ids.index, name=ids.name) if isinstance(ids, pd.Series) else values
