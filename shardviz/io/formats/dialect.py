"""How a delimited file is written, told from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice

import numpy as np

from shardviz.io.limits import LONGEST_LINE
from shardviz.io.spelling import is_number

WHITESPACE = " "
ONE_COLUMN = "\x1e"
STAND_IN = "\x1f"  # for a separator of several bytes, which the parsers do not take
SEPARATORS = (",", "\t", ";", "::", "|", WHITESPACE)
RECORDS_WEIGHED = 200

_AFTER_EDGE = re.compile(rb" (?:\{.*\}|[#%] .*)$", re.MULTILINE)  # networkx's data, or a remark
_SPACES = re.compile(rb"  +")

csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_LINE))


@dataclass(frozen=True)
class Record:
    line: int  # the lines above it
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    sep: str
    comments: str = ""  # the characters that make a line a comment

    @property
    def delimiter(self) -> str:
        """The one byte that separates cells once a text is `plain`."""
        return self.sep if len(self.sep.encode()) == 1 else STAND_IN

    @property
    def quoted(self) -> bool:
        return self.delimiter != STAND_IN

    def plain(self, text: bytes) -> bytes:
        """The same lines, with one `delimiter` between cells."""
        if self.delimiter == STAND_IN:
            return text.replace(self.sep.encode(), STAND_IN.encode())
        if self.sep != WHITESPACE:
            return text
        text = text.replace(b"\t", b" ")
        if b"  " in text:
            text = _SPACES.sub(b" ", text)
        if b"{" in text or b"#" in text or b"%" in text:
            text = _AFTER_EDGE.sub(b"", text.replace(b"\n ", b"\n"))
        return text.replace(b"\n ", b"\n").replace(b" \n", b"\n").removeprefix(b" ")

    def has_one_record_a_line(self, text: bytes) -> bool:
        """Whether it is sure, at a glance, that no line ends within a quoted cell."""
        if not self.quoted or b'"' not in text:
            return True
        data = np.frombuffer(b"\n" + text, np.uint8)
        quotes = np.flatnonzero(data == ord('"'))
        # Counting quotes is sound only if every other one opens a cell, or doubles the last.
        before = data[quotes[::2] - 1]
        opens = (before == ord(self.delimiter)) | (before == ord("\n")) | (before == ord('"'))
        inside = np.searchsorted(quotes, np.flatnonzero(data == ord("\n"))) & 1
        return bool(opens.all() and not inside.any())

    def whole_records(self, data: bytes) -> int:
        """How many of the bytes lie before the last line end that is outside quotes."""
        end = data.rfind(b"\n") + 1
        if self.has_one_record_a_line(data):
            return end
        in_cell = rb"[^%s\n]" % re.escape(self.delimiter.encode())
        closed = re.compile(rb'(?:[^"]++|(?<=%s)"|"(?:[^"]++|"")*+")*+' % in_cell)
        while (reached := closed.match(data, 0, end).end()) < end:  # type: ignore[union-attr]
            end = data.rfind(b"\n", 0, reached) + 1
        return end

    def records(self, text: bytes) -> Iterator[Record]:
        """The records of a plain text, empty lines left out. This is the slow, exact way."""
        reader = csv.reader(
            (line + "\n" for line in text.decode().split("\n")),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
        )
        line = 0
        for cells in reader:
            if cells:
                yield Record(line, cells)
            line = reader.line_num

    def filled_records(self, text: bytes) -> list[Record]:
        """The first records that hold anything, stripped."""
        records = self.records(self.plain(text))
        stripped = (Record(r.line, [*map(_unpadded, r.cells)]) for r in records)
        return list(islice((record for record in stripped if any(record.cells)), RECORDS_WEIGHED))


def _unpadded(cell: str) -> str:
    """A space before a cell's quotes hides them from the parser."""
    cell = cell.strip()
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    """The commonest number of cells; of equally common ones, the greatest."""
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width))


def guess_separator(text: bytes, suffixes: Sequence[str]) -> str:
    """The separator that cuts the lines most evenly, and into the most numbers.

    >>> guess_separator(b"a;b\\n1;2,5\\n3;4,5\\n", [".csv"])
    ';'
    """
    named = "," if ".csv" in suffixes else "\t" if ".tsv" in suffixes else None
    scores = {sep: _score(text, sep, named) for sep in SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else ONE_COLUMN


def _score(text: bytes, sep: str, named: str | None) -> float:
    if sep.encode() not in text and sep != WHITESPACE:
        return 0
    records = [record.cells for record in Dialect(sep).filled_records(text)]
    rows = list(dropwhile(lambda cells: len(cells) == 1, records))  # titles
    if len(rows) * 3 < len(records) or not rows or (width := usual_width(rows)) == 1:
        return 0
    even = [cells for cells in rows if len(cells) == width]
    if len(rows) < len(records) and is_number(records[-len(rows) - 1][0]):
        return 0  # a column of numbers, one of which is badly written
    numbers = sum(is_number(cell) for cells in even for cell in cells) / (len(even) * width)
    if sep == WHITESPACE and (len(even) * 2 < len(rows) or (named and numbers < 0.4)):
        return 0  # words in a cell
    fits_first = len(records[0]) == width
    return len(even) / len(rows) + numbers / 2 + fits_first / 2 + (sep == named) / 8
