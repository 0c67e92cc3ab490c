"""Recognising the forms that ids come in."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from shardviz import io
from shardviz.buckets import jagged
from shardviz.buckets.ids import widened
from shardviz.buckets.on_rank.shares import Column, RowsPart, Share, TensorPart
from shardviz.errors import InputError

LONE_NAME = "ids"  # of a bare array, when no table names it
MOST_BATCHES = 100_000
MOST_YIELDED_IDS = 10_000_000


def repeatable(data: Any) -> Any:
    """The data in a form that can be read again: a generator or a data loader becomes a list."""
    whole = (
        _is_batch(data) or hasattr(data, "ndim") or isinstance(data, Sequence) or io.is_rows(data)
    )
    if whole or not isinstance(data, Iterable):
        return data
    items = (_sparse(item) for item in data)
    held = list(islice(items, 1))
    most = MOST_BATCHES if held and _is_batch(held[0]) else MOST_YIELDED_IDS
    held += islice(items, most)
    if len(held) > most:
        raise InputError(
            f"The iterable gave over {most:,} items, which must all be held in memory. Take some "
            "with itertools.islice, or write the ids to Parquet, which is streamed."
        )
    return held


def _sparse(batch: Any) -> Any:
    """The ids of TorchRec's `Batch`."""
    return batch if hasattr(batch, "columns") else getattr(batch, "sparse_features", batch)


def open_share(data: Any, features: Sequence[str] | None) -> Share:
    """`features` are those of the tables, or None while these are not known."""
    if isinstance(data, Share):
        return data
    if isinstance(data, list | tuple) and data and not _is_pair(data) and _is_batch(data[0]):
        return Share([_open_part(batch, features) for batch in data], batched=True)
    if isinstance(data, list | tuple) and not data:
        return Share([], batched=True)
    return Share([_open_part(data, features)], batched=False)


def _is_batch(item: Any) -> bool:
    keyed = jagged.is_keyed(item) or hasattr(item, "sparse_features")
    return keyed or _is_pair(item) or isinstance(item, Mapping) or bool(getattr(item, "shape", ()))


def _is_pair(data: Any) -> bool:
    """Whether this is `(lengths, ids)`."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    return all(isinstance(one, list) or getattr(one, "ndim", 0) == 1 for one in data)


def _open_part(data: Any, features: Sequence[str] | None) -> TensorPart | RowsPart:
    data = _sparse(data)
    if jagged.is_keyed(data):
        names = list(dict.fromkeys(features or data.keys()))
        return _jagged_part(jagged.from_keyed(data, names), names) if names else TensorPart({})
    if _is_pair(data):
        names = list(features or [LONE_NAME])
        return _jagged_part(jagged.from_parts(data[0], data[1], names), names)
    if not io.is_rows(data):
        data = {_lone_feature(data, features): data}
    if isinstance(data, Mapping) and data and all(map(_is_id_tensor, data.values())):
        return TensorPart({str(name): _tensor_column(ids) for name, ids in data.items()})
    return RowsPart(io.open_rows(data))


def _lone_feature(data: Any, features: Sequence[str] | None) -> str:
    if not isinstance(data, Iterable) or getattr(data, "ndim", 1) not in (1, 2):
        raise InputError(
            f"Cannot read ids from {data!r:.80}. Pass a file, a DataFrame, an array of one "
            "or two dims, a KeyedJaggedTensor, or an iterable of batches."
        )
    if features and len(set(features)) > 1:
        raise InputError(
            f"The data is one array of ids, but the tables have {len(features)} features. Pass a "
            "dict or DataFrame with a column for each, or (lengths, ids)."
        )
    name = getattr(data, "name", None)
    return features[0] if features else name if name and isinstance(name, str) else LONE_NAME


def _jagged_part(batch: jagged.Jagged, names: Sequence[str]) -> TensorPart:
    features = zip(names, batch.by_feature(), strict=True)
    return TensorPart({name: Column(widened(ids), lengths) for name, (lengths, ids) in features})


def _is_id_tensor(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and value.dtype in (torch.int32, torch.int64) and value.ndim in (1, 2)


def _tensor_column(ids: torch.Tensor) -> Column:
    return Column(ids.flatten(), ids.new_full([len(ids)], ids.shape[1]) if ids.ndim == 2 else None)
