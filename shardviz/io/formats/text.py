"""What text formats share: blocks of whole records, and an index of them by row.

One quick pass notes where each block starts and how many rows it has. A rank then seeks to its
own blocks and parses no others.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from shardviz.errors import InputError
from shardviz.io import limits
from shardviz.io.file import File
from shardviz.io.formats.source import Chunk, FileSource, overlap
from shardviz.io.formats.stream import TextStream


@dataclass(frozen=True)
class Block:
    offset: int  # in the unpacked stream
    size: int
    line: int  # the number of its first line
    first: int  # the number of its first row
    rows: int


def line_starts(text: bytes) -> np.ndarray:
    """The first byte of each line of a text that ends in LF."""
    data = np.frombuffer(text, np.uint8)
    return np.concatenate([data[:1], data[1:].take(np.flatnonzero(data[:-1] == ord("\n")))])


class TextSource(FileSource):
    typed = False
    start = (0, 1)  # the offset and line at which rows begin

    def __init__(self, path: Path, options: File, stream: TextStream) -> None:
        super().__init__(path, options)
        self.stream = stream

    def whole_records(self, data: bytes) -> int:
        """How many of the bytes are whole records."""
        return data.rfind(b"\n") + 1

    def tidy(self, text: bytes) -> bytes:
        """The same lines, with those that hold no row made empty."""
        raise NotImplementedError

    def count_rows(self, text: bytes, line: int) -> int:
        return int(np.count_nonzero(line_starts(text) != ord("\n")))

    def parse(self, text: bytes, line: int, columns: Sequence[str]) -> list[pa.Array]:
        """The columns of a tidy block that starts at `line`."""
        raise NotImplementedError

    def row_lines(self, text: bytes) -> list[int]:
        """For each row of a tidy block, the lines that lie above it."""
        return [at for at, line in enumerate(text.split(b"\n")) if line]

    def blocks(self, size: int) -> Iterator[tuple[int, int, bytes]]:
        """The offset, first line and raw bytes of each block of about `size`."""
        offset, line = self.start
        with self.reading(), self.stream.open(offset) as file:
            held = b""
            while more := self.stream.read(file, max(size, len(held))):
                held += more
                if end := self.whole_records(held):
                    yield offset, line, held[:end]
                    lines = np.count_nonzero(np.frombuffer(held, np.uint8, end) == ord("\n"))
                    offset, line, held = offset + end, line + int(lines), held[end:]
                elif len(held) > limits.LONGEST_LINE:
                    raise InputError(
                        f"{self.name}, line {line:,}: the record is longer than the limit of "
                        f"{limits.LONGEST_LINE >> 20} MiB. Look for a quote that is never closed, "
                        "or put each record on its own line."
                    )
            if self.whole_records(held + b"\n") <= len(held):
                raise InputError(
                    f"{self.name}, line {line:,}: a quote opens a cell and is never closed. "
                    "Close it, or remove it."
                )
            if held:
                yield offset, line, held

    def _text(self, data: bytes) -> bytes:
        return self.tidy(self.stream.to_utf8(data))

    @cached_property
    def index(self) -> list[Block]:
        found, first = [], 0
        for offset, line, data in self.blocks(limits.BLOCK_BYTES):
            rows = self.count_rows(self._text(data), line)
            found.append(Block(offset, len(data), line, first, rows))
            first += rows
        return found

    @cached_property
    def _first_cells(self) -> dict[str, pa.Array]:
        for _, line, data in self.blocks(limits.SAMPLE_BYTES):
            cells = self.parse(self._text(data), line, self.columns)
            if len(cells[0]):
                return {
                    n: c[: limits.SAMPLE_ROWS] for n, c in zip(self.columns, cells, strict=True)
                }
        return dict.fromkeys(self.columns, pa.nulls(0))

    def sample(self, column: str) -> pa.Array:
        return self._first_cells[column]

    def type(self, column: str) -> pa.DataType:
        return pa.large_string()

    def count(self, columns: Sequence[str]) -> int:
        return sum(block.rows for block in self.index)

    def cut(self, columns: Sequence[str], start: int, stop: int) -> Self:
        part = copy.copy(self)
        vars(part).pop("_first_cells", None)
        part.index = [b for b in self.index if b.first < stop and b.first + b.rows > start]
        return part

    def chunks(self, columns: Sequence[str], start: int, stop: int | None) -> Iterator[Chunk]:
        """`start` and `stop` must be those that this source was cut to."""
        first = 0 if stop is None else self.index[0].first
        for line, data, expected in self._stretch(indexed=stop is not None):
            text = self._text(data)
            cells = self.parse(text, line, columns)
            if expected not in (None, len(cells[0])):
                raise self.changed()
            rows = overlap(first, len(cells[0]), start, stop)
            first += len(cells[0])
            if rows.start < rows.stop:
                place = partial(self._place, text, line, rows.start)
                yield Chunk([column[rows] for column in cells], place)

    def _stretch(self, indexed: bool) -> Iterator[tuple[int, bytes, int | None]]:
        if not indexed:
            yield from ((line, data, None) for _, line, data in self.blocks(limits.BLOCK_BYTES))
            return
        with self.reading(), self.stream.open(self.index[0].offset) as file:
            for block in self.index:
                yield block.line, self.stream.read(file, block.size), block.rows

    def _place(self, text: bytes, line: int, skipped: int, row: int) -> str:
        return f"{self.name}, line {line + self.row_lines(text)[skipped + row]:,}"
