"""Where the table in a delimited file begins, and whether its first row holds names."""

import re
from collections.abc import Sequence

from shardviz.errors import InputError
from shardviz.io.formats.dialect import Record, usual_width
from shardviz.io.names import ID_WORDS, MEASURE_WORDS, names_ids, words
from shardviz.io.spelling import guess_kind, is_missing, is_number

MOST_TITLES = 20
_NAME_WORDS = ID_WORDS | MEASURE_WORDS | {"name", "type", "relation", "category", "subject"}
_HASH = re.compile(r"[0-9a-fA-F]{8,16}")

Row = Sequence[str]


def table_width(records: Sequence[Record]) -> int:
    """The cells in a row. Titles above the table may outnumber its rows."""
    rows = [record.cells for record in records]
    return usual_width([row for row in rows if any(map(is_number, row))] or rows[len(rows) // 3 :])


def skip_titles(records: Sequence[Record], width: int) -> Sequence[Record]:
    """The records from the header, or else the first row, on."""
    start = 0
    for at, record in enumerate(records[: min(MOST_TITLES, len(records) - 1)]):
        following = records[at + 1]
        if _is_title(record.cells, following.cells, width):
            if at > start and len(records[start].cells) > 1:
                break  # a bad row below the header, which must be reported
            start = at + 1
        elif any(map(_is_value, record.cells)):
            break
        elif following.line > record.line + 1 and _is_name_row(following.cells, records[at + 2 :]):
            start = at + 1  # an empty line sets the titles apart
    return records[start:]


def _is_value(cell: str) -> bool:
    return is_number(cell) or _HASH.fullmatch(cell) is not None


def _is_title(row: Row, following: Row, width: int) -> bool:
    filled = [cell for cell in row if cell]
    if _is_value(filled[0]):
        return False
    if filled[0].endswith(":"):
        return True
    has_names_below = not any(map(_is_value, following))
    if width == 1:
        return has_names_below and (len(row) > 1 or len(row[0].split()) > 2)
    if len(filled) == 1 and row[0]:
        return has_names_below or len(row) == 1 or " " in row[0]
    if len(filled) < len(row) and has_names_below and all(following):  # headings over groups
        return sum(map(_is_name, following)) > sum(map(_is_name, row))
    return len(row) != width and has_names_below and len(following) != len(row) - 1 != 0


def _is_name_row(row: Row, below: Sequence[Record]) -> bool:
    return not any(map(_is_value, row)) and bool(below) and any(map(_is_value, below[0].cells))


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def is_header(first: Row, below: Sequence[Row], where: str) -> bool:
    """Whether the first row differs from those below it as names do from values."""
    below = [row for row in below if row != first]
    if len(first) > 1 and list(first) == ["", *map(str, range(len(first) - 1))]:
        return True  # pandas' index and numbered columns
    columns = [
        (cell, [row[at] for row in below if at < len(row) and not is_missing(row[at])])
        for at, cell in enumerate(first)
        if not is_missing(cell)
    ]
    numeric = [cell for cell, cells in columns if cells and guess_kind(cells) != "text"]
    worded = [cell for cell in numeric if not _is_value(cell)]
    if worded and (len(worded) * 2 > len(numeric) or any(map(_is_name, first))):
        return True
    if any(map(_is_value, first)):
        return False
    values = {cell for row in below for cell in row}
    if all(_is_name(cell) and cell not in values for cell, _ in columns):
        shapes = set(map(_shape, values))
        if not all(_shape(cell) in shapes for cell, _ in columns):
            return True
    if any(cell in values or _shape(cell) in map(_shape, cells) for cell, cells in columns):
        return False
    if not below or any(map(_is_name, first)):
        return True
    for cell, cells in columns:
        if cells and all(re.search(r"\d", value) for value in cells):
            return not re.search(r"\d", cell)
    raise InputError(
        f"{where}: cannot tell whether {list(first)[:4]} are the columns' names or a row of ids. "
        "Pass sv.File(path, header=True) or header=False."
    )


def _is_name(cell: str) -> bool:
    return names_ids(cell) or not _NAME_WORDS.isdisjoint(words(cell))


def fit_names(names: Row, below: Sequence[Row], width: int) -> list[str]:
    """The header's names, allowing for a separator at the end of only some lines."""
    fitted = list(names)
    while len(fitted) > width and not fitted[-1]:
        fitted.pop()
    if len(fitted) < width and not any(cell for row in below for cell in row[len(fitted) :]):
        return fitted + [""] * (width - len(fitted))
    if len(fitted) == width - 1 and [row[0] for row in below[:2]] == ["1", "2"]:
        return ["", *fitted]  # R gives its row numbers no name
    return fitted
