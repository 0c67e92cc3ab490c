"""Cells of any type as ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardviz.errors import InputError
from shardviz.io.cells import is_list_type, is_text_type, sliceable, to_arrow
from shardviz.io.spelling import LOST_DIGITS, BadId, Spelling, parse_texts


@dataclass(frozen=True)
class IdColumn:
    """The ids of some rows of one column. The arrays may be views of the input: do not write."""

    values: Any  # contiguous numpy int32 or int64, or an Arrow large_string array with no nulls
    lengths: np.ndarray | None = None  # int64 ids per row; None when each has exactly one
    missing: int = 0  # empty cells, and nulls inside lists
    unsigned: bool = False  # negative values stand for ids of 2^63 and more

    @property
    def rows(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def complete(self, name: str) -> Self:
        """The column, if nothing is missing from it."""
        if self.missing:
            values = f"{self.missing:,} missing value{'s' * (self.missing > 1)}"
            raise InputError(f"{name} has {values} (null or NaN). Drop or fill them first.")
        return self

    def row_lengths(self) -> np.ndarray:
        return np.ones(len(self.values), np.int64) if self.lengths is None else self.lengths


def join(columns: Sequence[IdColumn]) -> IdColumn:
    """One or more batches of a column as one."""
    if len(columns) == 1:
        return columns[0]
    values = [column.values for column in columns]
    jagged = any(column.lengths is not None for column in columns)
    return IdColumn(
        np.concatenate(values) if isinstance(values[0], np.ndarray) else pa.concat_arrays(values),
        np.concatenate([column.row_lengths() for column in columns]) if jagged else None,
        sum(column.missing for column in columns),
        any(column.unsigned for column in columns),
    )


def as_ids(values: Any, name: str = "ids") -> IdColumn:
    """The ids in a list, array, tensor or Series. int32 stays; other numbers become int64.

    >>> as_ids([[1, 2], None, [3.0]])
    IdColumn(values=array([1, 2, 3]), lengths=array([2, 0, 1]), missing=1, unsigned=False)
    """
    cells = sliceable(values, name)
    if getattr(cells, "ndim", 1) not in (1, 2):
        raise InputError(f"{name} has the shape {cells.shape}. Pass ids along one dim.")
    try:
        return convert(cells, Spelling())
    except BadId as bad:
        raise bad.at(f"{name}, at position {bad.row:,}") from None


def convert(cells: Any, spelling: Spelling) -> IdColumn:
    """Raises `BadId` with the row of the first cell that is no id."""
    is_plain = type(cells) is np.ndarray and cells.ndim == 1 and cells.dtype.kind in "iu"
    if is_plain and spelling.kind != "text" and not spelling.missing:
        return _integers(cells, spelling)
    array = to_arrow(cells)
    if spelling.listed and is_text_type(array.type):
        array = _split_lists(array)
    return _lists(array, spelling) if is_list_type(array.type) else _scalars(array, spelling)


def _integers(numbers: np.ndarray, spelling: Spelling) -> IdColumn:
    signed, width = numbers.dtype.kind == "i", numbers.dtype.itemsize
    if not signed and width == 8:
        wrapped = np.ascontiguousarray(numbers, np.uint64).view(np.int64)
        return IdColumn(wrapped, unsigned=True)
    narrow = signed and width == 4 and not spelling.wide
    return IdColumn(np.ascontiguousarray(numbers, np.int32 if narrow else np.int64))


def _scalars(array: pa.Array, spelling: Spelling) -> IdColumn:
    array = _typed(array, spelling)
    lengths, missing = None, array.null_count
    if missing:
        lengths = array.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)
        array = array.drop_null()
    if is_text_type(array.type):
        return IdColumn(array, lengths, missing)
    ids = _integers(array.to_numpy(), spelling)
    return IdColumn(ids.values, lengths, missing, ids.unsigned)


def _lists(array: pa.Array, spelling: Spelling) -> IdColumn:
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    try:
        ids = _scalars(to_arrow(array.flatten()), spelling)
    except BadId as bad:
        row = np.searchsorted(lengths.cumsum(), bad.row, side="right")
        raise BadId(bad.value, bad.problem, int(row)) from None
    if ids.lengths is not None:
        kept = np.concatenate([[0], ids.lengths.cumsum()])
        lengths = np.diff(kept[lengths.cumsum()], prepend=0)
    return IdColumn(ids.values, lengths, ids.missing + array.null_count, ids.unsigned)


def _split_lists(texts: pa.Array) -> pa.Array:
    """Lists of texts from "[1, 2]", numpy's "[1 2]", or "1|2"."""
    inner = pc.utf8_trim(texts, "[], \n")
    lists = pc.split_pattern_regex(inner, r"[,|;\s]+")
    return pc.if_else(pc.equal(inner, ""), pa.scalar([], lists.type), lists)


def _typed(array: pa.Array, spelling: Spelling) -> pa.Array:
    """An array of integers or large strings, null where an id is missing."""
    kind = array.type
    if array.null_count == len(array) and not (pa.types.is_integer(kind) or is_text_type(kind)):
        array = pa.nulls(len(array), pa.int64())
    elif kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
        array = _decode(array)
    elif pa.types.is_decimal(kind):
        array = parse_texts(array.cast(pa.large_string()), Spelling("integer", thousands=","))
    elif pa.types.is_floating(kind):
        array = _whole_floats(array)
    elif kind == pa.bool_() and spelling.kind == "text":
        array = array.cast(pa.large_string())
    elif not (pa.types.is_integer(kind) or is_text_type(kind)):
        row = pc.index(array.is_valid(), True).as_py()
        raise BadId(str(kind), "is no type for ids. Choose a column of integers or text", row)
    if spelling.missing:
        absent = pc.is_in(array.cast(pa.large_string()), pa.array(spelling.missing))
        array = pc.if_else(absent, None, array)
    if pa.types.is_integer(array.type) and spelling.kind != "text":
        return array
    texts = array.cast(pa.large_string())
    return parse_texts(texts, spelling) if spelling.kind in ("integer", "hex") else texts


def _decode(array: pa.Array) -> pa.Array:
    """Fixed-size bytes, such as UUIDs, in hexadecimal; other bytes as the text that they spell."""
    if pa.types.is_fixed_size_binary(array.type):
        texts = [cell and cell.hex() for cell in array.to_pylist()]
    else:
        texts = [cell and cell.decode(errors="backslashreplace") for cell in array.to_pylist()]
    return pa.array(texts, pa.large_string())


def _whole_floats(array: pa.Array) -> pa.Array:
    floats = array.to_numpy(zero_copy_only=False)  # a null becomes NaN
    absent = np.isnan(floats)
    floats = np.where(absent, 0, floats)
    fraction = (floats != np.floor(floats)) | np.isinf(floats)
    bad = fraction | (np.abs(floats) >= 2 ** (np.finfo(floats.dtype).nmant + 1))
    if bad.any():
        row = int(bad.argmax())
        problem = "is not a whole number. Choose a column of ids" if fraction[row] else LOST_DIGITS
        raise BadId(float(floats[row]), problem, row)
    return pa.array(floats.astype(np.int64), mask=absent)
