"""Which format a file has. Its first bytes decide, before its name."""

import zipfile
from pathlib import Path

from shardviz.errors import InputError
from shardviz.io.file import File
from shardviz.io.formats.arrays import ArraySource, NumpySource, TorchSource
from shardviz.io.formats.columnar import ArrowSource, ParquetSource
from shardviz.io.formats.delimited import DelimitedSource
from shardviz.io.formats.json_lines import JsonSource
from shardviz.io.formats.source import Source, reading
from shardviz.io.formats.stream import ZIP, TextStream

_JSON_LINES = {".jsonl", ".ndjson"}
_SPREADSHEET = "{} is a spreadsheet. Save it as CSV, with the ids formatted as text."


def open_file(path: Path, options: File) -> Source:
    magic = _magic(path)
    if magic.startswith(b"PAR1\x15") or (magic.startswith(b"PAR1") and path.suffix == ".parquet"):
        return ParquetSource(path, options)
    if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return ArrowSource(path, options, is_stream=magic[0] == 0xFF)
    if magic.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(_SPREADSHEET.format(path))
    if arrays := _open_arrays(path, options, magic):
        return arrays
    with reading(str(path)):
        stream = TextStream.detect(path, options.encoding)
        start = stream.start().lstrip()
    if options.sep is None and start.startswith(b"[") and start[1:].lstrip()[:1] in b"{[":
        raise InputError(
            f"{path} is one JSON array. Write a record on each line, as DataFrame.to_json(path, "
            "orient='records', lines=True) does."
        )
    is_object = start[:1] == b"{" and start[1:].lstrip()[:1] in b'"}'
    is_json = options.sep is None and (is_object or (start and _JSON_LINES & set(path.suffixes)))
    return (JsonSource if is_json else DelimitedSource)(path, options, stream)


def _magic(path: Path) -> bytes:
    with reading(str(path)):
        path.stat()
        if not path.is_file():
            raise InputError(
                f"{path} is a pipe or a device, which ranks cannot share. Save it first."
            )
        with open(path, "rb") as file:
            return file.read(8)


def _open_arrays(path: Path, options: File, magic: bytes) -> ArraySource | None:
    if magic.startswith(b"\x93NUMPY"):
        return NumpySource(path, options, None)
    if magic.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):  # a pickle
        return TorchSource(path, options, is_zip=False)
    if not magic.startswith(ZIP):
        return None
    with reading(str(path)), zipfile.ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    if any(name.endswith("/data.pkl") for name in sizes):
        return TorchSource(path, options, is_zip=True)
    if "xl/workbook.xml" in sizes or "content.xml" in sizes:
        raise InputError(_SPREADSHEET.format(path))
    if sizes and all(name.endswith(".npy") for name in sizes):
        members = {name.removesuffix(".npy"): size for name, size in sizes.items()}
        return NumpySource(path, options, members)
    return None
