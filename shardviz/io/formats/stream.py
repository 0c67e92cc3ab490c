"""The bytes of a text file: unpacked, and in an encoding whose line ends are single bytes."""

import codecs
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from shardviz.errors import InputError
from shardviz.io.limits import BLOCK_BYTES, SAMPLE_BYTES

ZIP = b"PK\x03\x04"
_PACKINGS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d[1\x17]": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ": "xz",
    ZIP: "zip",
}
_WIDE_STARTS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}
_AS_WINDOWS = "shardviz-cp1252"


def _as_windows(error: Any) -> tuple[str, int]:
    """Byte by byte, so that an id reads the same in whichever block, and no two ids merge."""
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_AS_WINDOWS, _as_windows)


def _match(patterns: dict[bytes, str], start: bytes) -> str | None:
    return next((name for pattern, name in patterns.items() if re.match(pattern, start)), None)


@dataclass(frozen=True)
class TextStream:
    path: Path
    packing: str | None = None
    wide: str | None = None  # UTF-16 or UTF-32, which is recoded as it is read
    encoding: str | None = None  # any other that the user named, recoded block by block
    mac_lines: bool = False  # lines end in CR alone

    @classmethod
    def detect(cls, path: Path, encoding: str | None) -> Self:
        with open(path, "rb") as file:
            stream = cls(path.absolute(), _match(_PACKINGS, file.read(8)))
        if encoding is None:
            stream = replace(stream, wide=_match(_WIDE_STARTS, stream.start()))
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
            return file.read(SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        with ExitStack() as stack:
            file = self._unpack(stack.enter_context(open(self.path, "rb")))
            if self.wide:
                file = pa.transcoding_input_stream(pa.PythonFile(file, "r"), self.wide, "utf-8")
            stack.enter_context(file)
            if self.packing or self.wide:
                while offset and (passed := len(file.read(min(offset, BLOCK_BYTES)))):
                    offset -= passed
            else:
                file.seek(offset)
            yield file

    def _unpack(self, file: Any) -> Any:
        if self.packing == "xz":
            return lzma.open(file)
        if self.packing != "zip":
            return pa.CompressedInputStream(file, self.packing) if self.packing else file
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
