"""From what a user passes to the sources that it names. A file's first bytes decide its format."""

import glob
import os
import zipfile
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardviz.errors import InputError
from shardviz.io.file import File
from shardviz.io.formats.arrays import ArraySource, MemorySource, NumpySource, TorchSource
from shardviz.io.formats.delimited import DelimitedSource
from shardviz.io.formats.json_lines import JsonSource
from shardviz.io.formats.parquet_arrow import ArrowSource, ParquetSource
from shardviz.io.formats.source import Source, reading
from shardviz.io.formats.text import ZIP, TextStream
from shardviz.io.ids import is_instance
from shardviz.io.limits import MOST_FILES
from shardviz.io.names import distinct
from shardviz.io.rows import Rows, SourceShare

TABLE_SUFFIXES = frozenset(
    {".csv", ".tsv", ".jsonl", ".ndjson", ".npy", ".npz", ".pt"}
    | {".parquet", ".pq", ".arrow", ".feather", ".ipc"}
)
NOTES = frozenset({"readme", "license", "licence", "citation", "notice"})
_JSON_LINES = {".jsonl", ".ndjson"}
_SPREADSHEET = "{} is a spreadsheet. Save it as CSV, with the ids formatted as text."


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | File)


def _is_table(data: Any) -> bool:
    return is_instance(data, "pandas", "DataFrame") or (
        hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema")
    )


def is_rows(data: Any) -> bool:
    """Whether `open_rows` takes it."""
    return names_files(data) or isinstance(data, Rows | Mapping) or _is_table(data)


def names_files(data: Any) -> bool:
    """Whether this is a path or a list of them. Strings are ids, unless the first names files."""
    if not isinstance(data, list | tuple):
        return _is_path(data)
    if not data or (isinstance(data[0], str) and not _is_path_text(data[0])):
        return False
    return all(map(_is_path, data))


def _suffixes(name: str) -> set[str]:
    return set(Path(name.lower()).suffixes[-2:])


def _is_path_text(text: str) -> bool:
    has_marks = ("." in text or os.sep in text) and any(map(str.isalnum, text))
    if not has_marks or "\0" in text:
        return False
    if _suffixes(text) & {*TABLE_SUFFIXES, ".txt", ".gz"}:
        return True
    path = os.path.expanduser(text)
    return os.path.exists(path) or any(glob.iglob(path))


def open_rows(data: Any) -> Rows:
    """Open a path, glob, folder, `File` or list of these, a DataFrame, Arrow table or dict."""
    if isinstance(data, Rows):
        return data
    if isinstance(data, Mapping):
        return _rows([MemorySource.of("the data", data)])
    if _is_table(data):
        return _rows([_open_table(data)])
    listed = data if isinstance(data, list | tuple) else [data]
    if not listed or not all(map(_is_path, listed)):
        raise InputError(
            f"Cannot read rows from this {type(data).__name__}. Pass a path, a DataFrame, an "
            "Arrow table, or a dict of columns."
        )
    files = [item if isinstance(item, File) else File(item) for item in listed]
    paths = list(islice(((path, file) for file in files for path in _paths(file)), MOST_FILES + 1))
    if len(paths) > MOST_FILES:
        raise InputError(f"{listed[0]} names over {MOST_FILES:,} files, the limit. Narrow it.")
    sources = [open_file(path, file) for path, file in paths]
    if not any(source.columns for source in sources):
        raise InputError(
            f"{sources[0].name} holds no rows. Choose another file; or if its ids begin with # "
            "or %, as comments do, pass sv.File(path, skip_lines=0)."
        )
    return _rows([source for source in sources if source.columns])


def _open_table(data: Any) -> Source:
    if is_instance(data, "pandas", "DataFrame"):
        columns = [column for _, column in data.items()]
        named = dict(zip(distinct(data.columns), columns, strict=True))
        return MemorySource.of("the DataFrame", named)
    table = pa.table(data)
    named = dict(zip(distinct(table.column_names), table.columns, strict=True))
    return MemorySource.of("the table", named)


def _rows(sources: list[Source]) -> Rows:
    first, more = sources[0], len(sources) - 1
    name = f"{first.name} and {more:,} more" if more else first.name
    return Rows(name, first.columns, first.columns, [SourceShare(source) for source in sources])


def _paths(file: File) -> Iterator[Path]:
    given: Any = file.path
    for item in given if isinstance(given, list | tuple) else [given]:
        text = os.path.expanduser(item)
        if "://" in text:
            raise InputError(f"{text} is a URL. Copy or mount the data, and pass its local path.")
        if os.path.exists(text):
            matches = [text]
        else:
            matches = [] if "\0" in text else glob.glob(text, recursive=True)
        if not matches:
            raise InputError(f"No file matches {text!r} (looking from {os.getcwd()}).")
        found = []
        for path in map(Path, matches):
            if path.is_dir():
                found.extend(_folder(path))
            elif matches == [text] or _is_data(path.name):
                found.append(path)
        if not found:
            raise InputError(f"{text} holds no data files. Choose another folder.")
        yield from sorted(set(found))


def _is_data(name: str) -> bool:
    """Not a marker such as _SUCCESS, a checksum, a lock file or a README."""
    return not name.startswith((".", "_", "~$")) and name.split(".")[0].lower() not in NOTES


def _folder(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_is_data, folders)
        found.extend(Path(parent, name) for name in filter(_is_data, files))
        if len(found) > MOST_FILES:
            return found
    return [path for path in found if _suffixes(path.name) & TABLE_SUFFIXES] or found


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
