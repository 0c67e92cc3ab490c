"""numpy's .npy and .npz, and torch's .pt. Nothing in them is ever unpickled as code."""

import math
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from shardviz.errors import InputError
from shardviz.io.cells import sliceable
from shardviz.io.file import File
from shardviz.io.formats.memory import Lane, Shape, common_rows, lanes, shape_of
from shardviz.io.formats.source import Chunk, FileSource, batch_rows

DEEPEST = 8  # dicts within dicts in a .pt file


class ArraySource(FileSource):
    """A file of named arrays; the key "" stands for a lone one."""

    def describe(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self.lanes = lanes(shapes, self.name)
        self.check_width(len(self.lanes))
        self.columns = list(self.lanes)
        self.named = "" not in shapes

    def pieces(self, lanes: list[Lane], spans: list[tuple[int, int]]) -> Iterator[Sequence[Any]]:
        """For each span of rows, each lane's cells."""
        raise NotImplementedError

    def count(self, columns: Sequence[str]) -> int:
        return common_rows({column: self.lanes[column].rows for column in columns}, self.name)

    def chunks(self, columns: Sequence[str], start: int, stop: int | None) -> Iterator[Chunk]:
        stop = self.count(columns) if stop is None else stop
        wanted = [self.lanes[column] for column in columns]
        step = batch_rows(sum(math.prod(self.shapes[w.key]) / max(w.rows, 1) for w in wanted))
        spans = [(low, min(low + step, stop)) for low in range(start, stop, step)]
        with self.reading():
            for (low, _), cells in zip(spans, self.pieces(wanted, spans), strict=True):
                yield self.numbered(cells, low)


@dataclass(frozen=True)
class Stored:
    """The header of one .npy."""

    shape: Shape
    by_column: bool  # Fortran order
    dtype: np.dtype
    offset: int

    def read(self, file: IO[bytes], start: int, stop: int) -> np.ndarray:
        """Elements in the order in which they are stored."""
        file.seek(self.offset + start * self.dtype.itemsize)
        data = file.read((stop - start) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype, stop - start)

    def cells(self, file: IO[bytes], lane: Lane, low: int, high: int) -> np.ndarray:
        if len(self.shape) == 1:
            return self.read(file, low, high)
        width = self.shape[1 - lane.axis]
        if lane.axis == self.by_column:  # a row's cells lie together
            rows = self.read(file, low * width, high * width).reshape(high - low, width)
            return rows if lane.index is None else rows[:, lane.index]
        starts = [at * lane.rows for at in range(width) if lane.index in (None, at)]
        runs = [self.read(file, start + low, start + high) for start in starts]
        return (
            np.array(runs, self.dtype).reshape(-1, high - low).T if lane.index is None else runs[0]
        )


class NumpySource(ArraySource):
    def __init__(self, path: Path, options: File, members: Mapping[str, int] | None) -> None:
        """`members` has the size of each .npy within an .npz."""
        super().__init__(path, options)
        sizes = {"": self.size} if members is None else members
        with self.reading():
            self.stored = {key: self._header(key, size) for key, size in sizes.items()}
        self.describe({key: stored.shape for key, stored in self.stored.items()})

    @contextmanager
    def _open(self, key: str) -> Iterator[IO[bytes]]:
        if not key:
            with open(self.path, "rb") as file:
                yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as member:
                yield member

    def _header(self, key: str, size: int) -> Stored:
        with self._open(key) as file:
            is_first = npy.read_magic(file) == (1, 0)
            try:
                header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
                    file
                )
            except Exception as error:  # numpy lets its tokenizer's and parser's errors through
                raise ValueError(error) from None
            stored = Stored(*header, file.tell())
        if stored.dtype.hasobject or stored.dtype.names:
            raise InputError(
                f"{self.name} holds Python objects or records, which are not read. Save plain "
                "arrays of integers or strings, or use Parquet."
            )
        needed = stored.offset + math.prod(stored.shape) * max(stored.dtype.itemsize, 1)
        if needed > size or min(stored.shape, default=0) < 0:
            raise EOFError(f"the shape {stored.shape} needs {needed:,} bytes, of {size:,}")
        return stored

    def pieces(self, lanes: list[Lane], spans: list[tuple[int, int]]) -> Iterator[Sequence[Any]]:
        return zip(*(self._lane(lane, spans) for lane in lanes), strict=True)

    def _lane(self, lane: Lane, spans: list[tuple[int, int]]) -> Iterator[np.ndarray]:
        with self._open(lane.key) as file:  # its own, so that a compressed one only moves forward
            for low, high in spans:
                yield self.stored[lane.key].cells(file, lane, low, high)


class TorchSource(ArraySource):
    def __init__(self, path: Path, options: File, is_zip: bool) -> None:
        super().__init__(path, options)
        self.is_zip = is_zip
        self.describe({key: shape_of(array) for key, array in self.arrays().items()})

    def arrays(self) -> dict[str, Any]:
        import torch

        with self.reading(), warnings.catch_warnings(action="ignore"):
            try:
                saved = torch.load(self.path, "cpu", weights_only=True, mmap=self.is_zip)
            except Exception:  # its unpickler fails in many ways
                raise InputError(
                    f"{self.name} is damaged, or holds more than tensors and dicts of them, and "
                    "loading that could run code. Save the tensors alone, as in "
                    "torch.save({'edge_index': data.edge_index}, path)."
                ) from None
        return dict(self._flatten(saved, []))

    def _flatten(self, saved: Any, keys: list[str]) -> Iterator[tuple[str, Any]]:
        import torch

        is_list = isinstance(saved, list | tuple)
        if is_list and saved and all(isinstance(item, torch.Tensor) for item in saved):
            saved = dict(enumerate(saved))
        if isinstance(saved, Mapping) and len(keys) < DEEPEST:
            for key, value in saved.items():
                yield from self._flatten(value, [*keys, str(key)])
        elif is_list or isinstance(saved, torch.Tensor):
            is_half = getattr(saved, "dtype", None) == torch.bfloat16  # features, never ids
            if not is_half:
                yield ".".join(keys), sliceable(saved, f"{self.name} {'.'.join(keys)}".strip())

    def pieces(self, lanes: list[Lane], spans: list[tuple[int, int]]) -> Iterator[Sequence[Any]]:
        arrays = self.arrays()
        for low, high in spans:
            yield [lane.of(arrays[lane.key])[low:high] for lane in lanes]
