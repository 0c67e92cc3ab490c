"""Any in-memory column as one numpy or Arrow array, with no digit lost on the way."""

import math
import operator
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from shardviz.errors import InputError
from shardviz.io.spelling import EXACT_IN_FLOAT, LOST_DIGITS, BadId, check_range, integer_array


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a module that the value cannot then be from."""
    loaded = sys.modules.get(module)
    return bool(loaded) and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def is_list_type(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists | pa.ListViewType | pa.LargeListViewType)


def is_text_type(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def id_type(kind: pa.DataType) -> pa.DataType:
    """The type of the ids themselves, inside any lists and dictionaries."""
    nested = is_list_type(kind) or pa.types.is_dictionary(kind)
    return id_type(kind.value_type) if nested else kind


def sliceable(values: Any, name: str) -> Any:
    """A numpy array, Arrow array, Series or list with the same items, sharing memory if it can."""
    if is_instance(values, "torch", "Tensor"):
        try:
            return values.numpy(force=True)
        except (TypeError, RuntimeError):
            raise InputError(
                f"{name} is a {values.layout} tensor of {values.dtype}, which cannot hold ids. "
                "Pass a dense tensor of int32 or int64."
            ) from None
    if isinstance(values, np.ndarray | pa.Array | pa.ChunkedArray | list):
        return values
    if is_instance(values, "pandas", "Series", "Index"):
        return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    if is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        return values
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < EXACT_IN_FLOAT:
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    if hasattr(values, "__arrow_c_stream__"):
        return pa.chunked_array(values)
    if hasattr(values, "__array__"):
        return np.asarray(values)
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping):
        return list(values)
    raise InputError(f"{name} is {values!r:.60}. Pass a list, array or tensor of ids.")


def to_arrow(values: Any) -> pa.Array:
    """One Arrow array for what `sliceable` gives. Each row of a matrix becomes a list."""
    if isinstance(values, np.ndarray) and values.ndim == 2:
        offsets = np.arange(len(values) + 1) * values.shape[1]
        return pa.LargeListArray.from_arrays(offsets, to_arrow(values.reshape(-1)))
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            values = _from_objects(list(values))
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        return values.storage
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _from_objects(cells: list[Any]) -> pa.Array:
    """Numbers and lists of numbers, one by one: those that Arrow finds no single type for."""
    numbers: list[int | None] = []
    offsets, nested = [0], False
    for row, cell in enumerate(cells):
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        is_list = isinstance(cell, list | tuple | set | range)
        nested |= is_list
        try:
            numbers.extend(map(_number, cell if is_list else [cell]))
        except BadId as bad:
            raise BadId(bad.value, bad.problem, row) from None
        offsets.append(len(numbers))
    flat = integer_array(numbers)
    return pa.LargeListArray.from_arrays(offsets, flat) if nested else flat


def _number(cell: Any) -> int | None:
    if is_instance(cell, "torch", "Tensor"):  # it has `__index__`, whatever it holds
        cell = cell.tolist()
    if cell is None or cell is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if isinstance(cell, float | np.floating | Decimal):
        if math.isnan(cell):
            return None
        if not math.isfinite(cell) or cell != int(cell):
            raise BadId(cell, "is not a whole number. Choose a column of ids")
        if abs(int(cell)) >= EXACT_IN_FLOAT and not isinstance(cell, Decimal):
            raise BadId(cell, LOST_DIGITS)
        return check_range(int(cell))
    if isinstance(cell, list | tuple):
        raise BadId(cell, "is itself a list, within a list. Pass the ids alone, or lists of them")
    if isinstance(cell, bool) or not hasattr(cell, "__index__"):
        raise BadId(cell, "is not an integer. Ids must be all integers or all valid text")
    return check_range(operator.index(cell))
