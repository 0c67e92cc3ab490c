"""Columns that are already in memory, and what a matrix means as columns."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from shardviz.errors import InputError
from shardviz.io.cells import sliceable
from shardviz.io.formats.source import Chunk, Source, batch_rows
from shardviz.io.limits import MOST_COLUMNS

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Lane:
    """A column within the array `key`: all of it, or one `index` across the rows' `axis`."""

    key: str
    rows: int
    axis: int = 0
    index: int | None = None

    def of(self, array: Any) -> Any:
        if self.index is None:
            return array
        return array[self.index] if self.axis else array[:, self.index]


def lanes(shapes: Mapping[str, Shape], where: str) -> dict[str, Lane]:
    """The columns of named arrays; the key "" stands for a lone array.

    2 × E is two columns, as is E × 2 under a name with "edge" in it. Any other matrix is a column
    of lists if it has a name, or else a table. Scalars and higher dims are left out.
    """
    found = {}
    for key, shape in shapes.items():
        if len(shape) == 1:
            found[key or "0"] = Lane(key, shape[0])
        if len(shape) != 2:
            continue
        is_edges = not key or "edge" in key.lower()
        if shape[0] == 2 and (is_edges or (2,) not in shapes.values()):
            axis = 1
        elif not key or (is_edges and shape[1] == 2):
            axis = 0
        else:
            found[key] = Lane(key, shape[0])
            continue
        if shape[1 - axis] > MOST_COLUMNS:
            raise InputError(f"{where} has the shape {shape}. Save it as 2 × E, or rows × columns.")
        for index in range(shape[1 - axis]):
            found[f"{key}.{index}" if key else str(index)] = Lane(key, shape[axis], axis, index)
    if not found:
        raise InputError(f"{where} has no columns: it holds no array of one or two dims.")
    return found


def common_rows(rows: Mapping[str, int], where: str) -> int:
    if len(set(rows.values())) > 1:
        listed = ", ".join(f"{name!r} has {count:,}" for name, count in list(rows.items())[:8])
        raise InputError(
            f"The columns of {where} differ in length: {listed}. Name the ones to use."
        )
    return next(iter(rows.values()), 0)


def shape_of(array: Any) -> Shape:
    return tuple(array.shape) if hasattr(array, "shape") else (len(array),)


class MemorySource(Source):
    def __init__(self, name: str, cells: dict[str, Any]) -> None:
        self.name = name
        self.cells = cells
        self.columns = list(cells)
        self.first = 0  # the row at which `cells` begin, once cut

    @classmethod
    def of(cls, name: str, data: Mapping[Any, Any]) -> Self:
        arrays = {str(key): sliceable(values, f"Column {key!r}") for key, values in data.items()}
        found = lanes({key: shape_of(array) for key, array in arrays.items()}, name.capitalize())
        return cls(name, {column: lane.of(arrays[lane.key]) for column, lane in found.items()})

    def count(self, columns: Sequence[str]) -> int:
        rows = {column: len(self.cells[column]) for column in columns}
        return self.first + common_rows(rows, self.name)

    def chunks(self, columns: Sequence[str], start: int, stop: int | None) -> Iterator[Chunk]:
        stop = self.count(columns) if stop is None else stop
        step = batch_rows(len(columns))
        for low in range(max(start, self.first), stop, step):
            rows = slice(low - self.first, min(low + step, stop) - self.first)
            yield self.numbered([self.cells[column][rows] for column in columns], low)

    def cut(self, columns: Sequence[str], start: int, stop: int) -> Self:
        part = copy.copy(self)
        rows = slice(start - self.first, stop - self.first)
        part.cells = {column: self.cells[column][rows] for column in columns}
        part.first = start
        return part

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cells": {name: _compact(c) for name, c in self.cells.items()}}


def _compact(cells: Any) -> Any:
    """A slice of an Arrow array would pickle its parent's whole buffers."""
    if isinstance(cells, pa.ChunkedArray):
        return pa.chunked_array([_compact(chunk) for chunk in cells.chunks], cells.type)
    return pa.concat_arrays([cells]) if isinstance(cells, pa.Array) else cells
