"""What text formats share: a decompressed stream, blocks of whole records, and an index by row.

One quick pass notes where each block starts and how many rows it has. A rank then seeks to its
own blocks and parses no others.
"""

import codecs
import copy
import lzma
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardviz.errors import InputError
from shardviz.io import limits
from shardviz.io.encoding import wide_encoding
from shardviz.io.file import File
from shardviz.io.formats.source import Chunk, FileSource, overlap

ZIP = b"PK\x03\x04"
_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d[1\x17]": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ": "xz",
    ZIP: "zip",
}
_AS_WINDOWS = "shardviz-cp1252"


def _as_windows(error: Any) -> tuple[str, int]:
    """Byte by byte, so that an id reads the same in whichever block, and no two ids merge.

    No one encoding fits a file joined from UTF-8 and Windows-1252 ones, so no detector reads it.
    """
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_AS_WINDOWS, _as_windows)


def _compression(start: bytes) -> str | None:
    return next((name for magic, name in _COMPRESSIONS.items() if re.match(magic, start)), None)


@dataclass(frozen=True)
class TextStream:
    """A text file's bytes: decompressed, and in an encoding whose line ends are single bytes."""

    path: Path
    compression: str | None = None
    wide: str | None = None  # UTF-16 or UTF-32, which is recoded as it is read
    encoding: str | None = None  # any other that the user named, recoded block by block
    mac_lines: bool = False  # lines end in CR alone

    @classmethod
    def detect(cls, path: Path, encoding: str | None) -> Self:
        with open(path, "rb") as file:
            stream = cls(path.absolute(), _compression(file.read(8)))
        if encoding is None:
            stream = replace(stream, wide=wide_encoding(stream.start()))
        elif "\n".encode(encoding).removeprefix(codecs.BOM_UTF8) != b"\n":
            stream = replace(stream, wide=encoding)
        else:
            stream = replace(stream, encoding=encoding)
        start = stream.start()
        if b"\0" in start.rstrip(b"\0") or start.startswith(b"\0"):
            raise InputError(
                f"{path} is not text, Parquet, Arrow, .npy, .npz or .pt. Convert it; if it is "
                "text, name its encoding with sv.File(path, encoding=...)."
            )
        return replace(stream, mac_lines=start.count(b"\r") > 2 * start.count(b"\n"))

    def start(self) -> bytes:
        with self.open() as file:
            return file.read(limits.SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        with ExitStack() as stack:
            file = self._decompress(stack.enter_context(open(self.path, "rb")))
            if self.wide:
                file = pa.transcoding_input_stream(pa.PythonFile(file, "r"), self.wide, "utf-8")
            stack.enter_context(file)
            if self.compression or self.wide:
                while offset and (passed := len(file.read(min(offset, limits.BLOCK_BYTES)))):
                    offset -= passed
            else:
                file.seek(offset)
            yield file

    def _decompress(self, file: Any) -> Any:
        if self.compression == "xz":
            return lzma.open(file)
        if self.compression != "zip":
            return pa.CompressedInputStream(file, self.compression) if self.compression else file
        archive = zipfile.ZipFile(file)
        members = [m for m in archive.infolist() if m.file_size and "__MACOSX" not in m.filename]
        if len(members) != 1 or members[0].flag_bits & 1:
            raise InputError(f"{self.path} has a password, or not exactly one file. Unzip it.")
        return archive.open(members[0])

    def read(self, file: Any, size: int) -> bytes:
        data = file.read(size)
        return data.replace(b"\r", b"\n") if self.mac_lines else data

    def to_utf8(self, data: bytes) -> bytes:
        """Whole lines as UTF-8 that end in LF. Bytes that are not UTF-8 are taken as Windows'."""
        if self.encoding:
            try:
                data = data.decode(self.encoding).encode()
            except UnicodeError as error:
                raise InputError(f"{self.path}: {error}. Pass another encoding=.") from None
        elif not data.isascii():
            data = data.decode(errors=_AS_WINDOWS).encode()
        if not data.isascii():
            data = data.replace(codecs.BOM_UTF8, b"")  # files joined by `cat` have several
        if b"\r" in data:
            data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return data if data.endswith(b"\n") else data.rstrip(b"\x1a\0") + b"\n"


@dataclass(frozen=True)
class Block:
    offset: int  # in the decompressed stream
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

    def share(self, columns: Sequence[str], start: int, stop: int) -> Self:
        share = copy.copy(self)
        vars(share).pop("_first_cells", None)
        share.index = [b for b in self.index if b.first < stop and b.first + b.rows > start]
        return share

    def chunks(self, columns: Sequence[str], start: int, stop: int | None) -> Iterator[Chunk]:
        """`start` and `stop` must be those that `share` was given."""
        first = 0 if stop is None else self.index[0].first
        for line, data, expected in self._read_blocks(indexed=stop is not None):
            text = self._text(data)
            cells = self.parse(text, line, columns)
            if expected not in (None, len(cells[0])):
                raise self.changed()
            rows = overlap(first, len(cells[0]), start, stop)
            first += len(cells[0])
            if rows.start < rows.stop:
                place = partial(self._place, text, line, rows.start)
                yield Chunk([column[rows] for column in cells], place)

    def _read_blocks(self, indexed: bool) -> Iterator[tuple[int, bytes, int | None]]:
        if not indexed:
            yield from ((line, data, None) for _, line, data in self.blocks(limits.BLOCK_BYTES))
            return
        with self.reading(), self.stream.open(self.index[0].offset) as file:
            for block in self.index:
                yield block.line, self.stream.read(file, block.size), block.rows

    def _place(self, text: bytes, line: int, skipped: int, row: int) -> str:
        return f"{self.name}, line {line + self.row_lines(text)[skipped + row]:,}"
