"""CSV, TSV and edge lists."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardviz.errors import InputError
from shardviz.io import limits
from shardviz.io.file import File
from shardviz.io.formats.dialect import (
    ONE_COLUMN,
    RECORDS_WEIGHED,
    WHITESPACE,
    Dialect,
    Record,
    fit_names,
    guess_separator,
    is_header,
    skip_titles,
    table_width,
)
from shardviz.io.formats.text import TextSource, TextStream, line_starts
from shardviz.io.ids import to_arrow
from shardviz.io.names import distinct, names_ids
from shardviz.io.parsing import is_number
from shardviz.text import counted

_SEP_LINE = re.compile(rb'"?sep=([\t !#-~])"?\W*', re.IGNORECASE)
_NO_SHEET_ERROR = rb"(?!N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)"  # "#N/A" starts a row
_COMMENT = re.compile(rb"[ \t]*[#%]" + _NO_SHEET_ERROR)


class DelimitedSource(TextSource):
    dialect = Dialect("::")  # until the real one is known, lines are split regardless of quotes
    header_line = b""  # it comes again in files that were joined by `cat`

    def __init__(self, path: Path, options: File, stream: TextStream) -> None:
        super().__init__(path, options, stream)
        self.columns = []
        raw_lines = self._first_lines()
        lines = [stream.to_utf8(line).replace(b"\n", b"") for line in raw_lines]
        above = self._lay_out(lines)
        self.start = (sum(len(line) + 1 for line in raw_lines[:above]), above + 1)
        if options.thousands is None and self.dialect.sep == ";":
            self.thousands = None  # where ";" separates, either mark may be the decimal one

    def _first_lines(self) -> list[bytes]:
        """Enough lines to hold the first rows, however many lines are to be skipped."""
        lines: list[bytes] = []
        filled, skipped = 0, self.options.skip_lines or 0
        for _, _, data in self.blocks(limits.SAMPLE_BYTES):
            for line in data.removesuffix(b"\n").split(b"\n"):
                lines.append(line)
                filled += len(lines) > skipped and bool(line.strip()) and not _COMMENT.match(line)
                if filled > 2 * RECORDS_WEIGHED:
                    return lines
            if filled > 2 or len(lines) > limits.MOST_LINES_ABOVE:
                break
        return lines

    def _lay_out(self, lines: list[bytes]) -> int:
        """Settle the dialect and the columns. Gives the number of lines above the first row."""
        skipped, sep = self.options.skip_lines or 0, self.options.sep
        if lines[skipped:] and (stated := _SEP_LINE.fullmatch(lines[skipped])):
            skipped, sep = skipped + 1, sep or stated[1].decode()
        has_comments = self.options.skip_lines is None  # else the table is known to begin here
        top = lines[skipped:] if has_comments else []
        remarks = list(takewhile(lambda line: not line.strip() or _COMMENT.match(line), top))
        skipped += len(remarks)
        remarks = [line for line in remarks if line.strip()]
        if remarks and remarks[0].startswith(b"%%MatrixMarket"):
            skipped += 1  # the matrix's size
        body = b"\n".join(
            b"" if has_comments and _is_comment(line) else line for line in lines[skipped:]
        )
        sep = sep or guess_separator(body, [suffix.lower() for suffix in self.path.suffixes])
        # Elsewhere "#" may begin an id, unless the file opens with such a comment.
        marks = "".join({chr(remark.lstrip()[0]) for remark in remarks})
        marks = "#%" if sep == WHITESPACE and has_comments else marks
        self.dialect = Dialect(sep, marks)
        records = self.dialect.filled_records(body)
        if not records:
            return len(lines)
        width = 1 if sep == ONE_COLUMN else table_width(records)
        if self.options.skip_lines is None:
            records = list(skip_titles(records, width))
        first = skipped + records[0].line
        if not self._name_columns(records, width, remarks, first):
            return first
        self.header_line = self.dialect.plain(lines[first] + b"\n")
        return first + 1 + "".join(records[0].cells).count("\n")

    def _name_columns(
        self, records: list[Record], width: int, remarks: list[bytes], line: int
    ) -> bool:
        """Gives whether the first record is a header."""
        first, *below = [record.cells for record in records]
        self.check_width(max(width, len(first)))
        header = self.options.header
        if header is None:
            header = is_header(first, below, f"{self.name}, line {line + 1:,}")
        if isinstance(header, list | tuple):
            if len(header) != width:
                raise InputError(
                    f"{self.name} has {width} columns, but header= names {len(header)}. "
                    "Name each column, or pass the right sep=."
                )
            names = list(header)
        elif header:
            names = fit_names([" ".join(cell.split()) for cell in first], below, width)
        else:
            names = self._remarked_names(remarks, width) if self.options.header is None else []
        self.named = bool(names)
        self.columns = distinct(names or range(width))
        return header is True

    def _remarked_names(self, remarks: list[bytes], width: int) -> list[str]:
        """The names in a last comment such as SNAP's "# FromNodeId  ToNodeId"."""
        records = (
            self.dialect.filled_records(remarks[-1].lstrip(b" \t#%") + b"\n") if remarks else []
        )
        names = records[0].cells if records else []
        are_names = len(names) == width and not any(map(is_number, names))
        is_sure = self.dialect.sep not in (WHITESPACE, ONE_COLUMN) or any(map(names_ids, names))
        return names if are_names and is_sure else []

    def whole_records(self, data: bytes) -> int:
        return self.dialect.whole_records(data)

    def tidy(self, text: bytes) -> bytes:
        text = self.dialect.plain(text)
        delimiter, marks = self.dialect.delimiter.encode(), self.dialect.comments.encode()
        padding = b" \t" + delimiter + (b'"' if b'""' in text and len(self.columns) > 1 else b"")
        suspect = np.zeros(256, bool)
        suspect[list(padding + marks)] = True
        repeats_header = self.header_line and self.header_line in text
        if not (repeats_header or suspect[line_starts(text)].any()):
            return text
        no_rows = [rb"(?:[ \t%s]%s)++" % (re.escape(delimiter), b'|""' * (b'"' in padding))]
        if marks:
            no_rows.append(rb"[ \t]*[%s]%s[^\n]*" % (marks, _NO_SHEET_ERROR))
        if self.header_line and self.header_line.count(b'"') % 2 == 0:
            no_rows.append(re.escape(self.header_line[:-1]))
        return re.sub(rb"\n(?:%s)(?=\n)" % b"|".join(no_rows), b"\n", b"\n" + text)[1:]

    def count_rows(self, text: bytes, line: int) -> int:
        if not self.dialect.has_one_record_a_line(text):
            return len(self.parse(text, line, self.columns[:1])[0])
        return super().count_rows(text, line)

    def row_lines(self, text: bytes) -> list[int]:
        return [record.line for record in self.dialect.records(text)]

    def parse(self, text: bytes, line: int, columns: Sequence[str]) -> list[pa.Array]:
        try:
            cells = self._parse_quickly(text, columns)
        except pa.ArrowInvalid:
            cells = self._parse_unevenly(text, line, columns)
        return [_trim(column) for column in cells]

    def _parse_quickly(self, text: bytes, columns: Sequence[str]) -> list[pa.Array]:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, column_names=self.columns
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.delimiter, quote_char=self.dialect.quoted and '"'
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(columns, pa.large_string()),
                include_columns=columns,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return [to_arrow(column) for column in table.columns]

    def _parse_unevenly(self, text: bytes, line: int, columns: Sequence[str]) -> list[pa.Array]:
        """Allow for empty cells after the last column, and name any other row that does not fit."""
        width, rows = len(self.columns), []
        least = len(re.sub(r"(\nUnnamed: \d+)+$", "", "\n".join(self.columns)).split("\n"))
        for record in self.dialect.records(text):
            if len(record.cells) < least or "".join(record.cells[width:]).strip():
                found = counted(len(record.cells), "cell")
                raise InputError(
                    f"{self.name}, line {line + record.line:,}: the row has {found}, where the "
                    f"table has {width}: {self.dialect.sep.join(record.cells)[:80]!r}. Fix the "
                    "row, or pass the right sep= or skip_lines= to sv.File."
                )
            rows.append(record.cells + [""] * (width - len(record.cells)))
        places = map(self.columns.index, columns)
        return [pa.array([row[at] or None for row in rows], pa.large_string()) for at in places]


def _is_comment(line: bytes) -> bool:
    """A lone quote shows that the line is the end of a cell instead."""
    return bool(_COMMENT.match(line)) and line.count(b'"') % 2 == 0


def _trim(cells: pa.Array) -> pa.Array:
    """Without padding, and without quotes that a space before them hid from the parser."""
    data = cells.buffers()[2]
    if not data or np.frombuffer(data, np.int8).min(initial=127) > ord(" "):
        return cells  # no space, control or non-ASCII character
    trimmed = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), '^"(.*)"$', r"\1")
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)
