"""Columns of ids, in memory or in files, read in batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shardviz.errors import InputError
from shardviz.io import IdColumn, Rows, names_files, open_rows
from shardviz.io.names import id_kind, names_ids, words
from shardviz.splits.ids import Ids

BATCH_ROWS = 1 << 20
END_NAMES = (
    ("src", "dst"),
    ("source", "target"),
    ("source", "destination"),
    ("from", "to"),
    ("head", "tail"),
)
NODE_NAMES = ("node", "node_id", "id")
ROW_NUMBER_NAMES = ("", "id", "index", "edge_id", "unnamed: 0")


@dataclass(frozen=True, eq=False)
class Batch:
    """Columns of equal length from `rows` rows. Lists are spread out, and gaps closed."""

    columns: Sequence[Ids]
    rows: int
    missing: int = 0
    row_of: np.ndarray | None = None  # each entry's row, unless there is one entry a row

    def row_numbers(self) -> torch.Tensor:
        return torch.arange(self.rows) if self.row_of is None else torch.from_numpy(self.row_of)


@dataclass(frozen=True, eq=False)
class MemoryTable:
    columns: Sequence[Ids]
    first_row: int = 0
    guess = ""

    def count(self) -> int:
        return len(self.columns[0])

    def part(self, index: int, parts: int) -> MemoryTable:
        start, stop = self.count() * index // parts, self.count() * (index + 1) // parts
        return MemoryTable([column[start:stop] for column in self.columns], start)

    def batches(self) -> Iterator[Batch]:
        for start in range(0, self.count(), BATCH_ROWS):
            columns = [column[start : start + BATCH_ROWS] for column in self.columns]
            yield Batch(columns, len(columns[0]))


@dataclass(frozen=True, eq=False)
class StreamedTable:
    """Some columns of a file or a DataFrame. Gaps are skipped if `lenient`, and else refused."""

    rows: Rows
    names: Sequence[str]
    lenient: bool
    guess: str = ""  # which columns were taken, if others would have done too

    @property
    def first_row(self) -> int:
        return self.rows.first_row

    def count(self) -> int:
        return self.rows.count()

    def part(self, index: int, parts: int) -> StreamedTable:
        return StreamedTable(self.rows.part(index, parts), self.names, self.lenient, self.guess)

    def batches(self) -> Iterator[Batch]:
        for batch in self.rows.batches():
            for name in () if self.lenient else self.names:
                batch[name].complete(f"The column {name!r}")
            yield aligned([batch[name] for name in self.names])


Table = MemoryTable | StreamedTable


def aligned(columns: Sequence[IdColumn]) -> Batch:
    """Pair every id of a row's cell with every id of its other cell."""
    ids = [Ids.of_column(column) for column in columns]
    missing = sum(column.missing for column in columns)
    if all(column.lengths is None for column in columns):
        return Batch(ids, len(ids[0]), missing)
    lengths = [column.row_lengths() for column in columns]
    entries = np.prod(lengths, axis=0)
    row_of = np.repeat(np.arange(len(entries)), entries)
    within = np.arange(len(row_of)) - (entries.cumsum() - entries)[row_of]
    spread = []
    for values, length in zip(ids, lengths, strict=True):
        within, offset = np.divmod(within, length[row_of])
        spread.append(values[(length.cumsum() - length)[row_of] + offset])
    return Batch(spread, len(entries), missing, row_of)


def with_columns(data: Any, rows: Rows, names: list[str], guess: str = "") -> StreamedTable:
    return StreamedTable(rows.select(list(dict.fromkeys(names))), names, names_files(data), guess)


def _by_plain_name(rows: Rows) -> dict[str, str]:
    return {name.strip().lower(): name for name in rows.columns}


def _named_ends(rows: Rows) -> list[str]:
    plain = _by_plain_name(rows)
    return next(([plain[a], plain[b]] for a, b in END_NAMES if a in plain and b in plain), [])


def _possible_ends(rows: Rows) -> list[str]:
    found = [name for name in rows.id_columns() if name.strip().lower() not in ROW_NUMBER_NAMES]
    return sorted(found, key=lambda name: not names_ids(name)) if len(found) > 2 else found


def holds_edges(rows: Rows) -> bool:
    """Whether the columns look like those of edges rather than of nodes."""
    names_nodes = not _by_plain_name(rows).keys().isdisjoint(set(NODE_NAMES) - {"id"})
    if _named_ends(rows) or names_nodes:
        return bool(_named_ends(rows))
    ends = _possible_ends(rows)[:2]
    # Nodes beside a feature, if read as edges, would seem not to leak.
    if len(ends) == 2 and "id" in words(ends[0]) and not names_ids(ends[1]):
        raise InputError(
            f"{rows.name} may list the nodes {ends[0]!r}, or edges from those to {ends[1]!r}. "
            "Say which: column= for nodes, or src= and dst= for edges."
        )
    return len(ends) > 1


def node_table(data: Any, column: str | None) -> StreamedTable:
    rows = open_rows(data)
    if column is not None:
        return with_columns(data, rows, [rows.find(column)])
    known = [name for plain, name in _by_plain_name(rows).items() if plain in NODE_NAMES]
    found = known or (list(rows.columns) if len(rows.columns) == 1 else list(rows.id_columns()))
    if not found:
        raise InputError(f"None of the columns {list(rows.columns)} holds ids. Name one: column=.")
    guess = f"Read node ids from the column {found[0]!r}; column= names another."
    has_rivals = len({*found, *filter(names_ids, rows.columns)}) > 1
    return with_columns(data, rows, found[:1], guess if has_rivals else "")


def edge_table(data: Any, src: str | None, dst: str | None) -> StreamedTable:
    rows = open_rows(data)
    if (src is None) != (dst is None):
        raise InputError("Name both columns of the edges, src= and dst=, or neither.")
    if src is not None and dst is not None:
        return with_columns(data, rows, [rows.find(src), rows.find(dst)])
    if ends := _named_ends(rows) or (list(rows.columns) if len(rows.columns) == 2 else []):
        return with_columns(data, rows, ends)
    found = _possible_ends(rows)
    if len(found) < 2:
        raise InputError(
            f"Edges need two columns of ids, and the columns are {list(rows.columns)}. "
            "Name the two with src= and dst=."
        )
    guess = f"Read edges from the columns {found[0]!r} and {found[1]!r}; src= and dst= name others."
    return with_columns(data, rows, found[:2], guess if len(found) > 2 else "")


def untyped(edges: Table) -> Table:
    """Edges between nodes of one type, with a remark if their columns are named for two."""
    if isinstance(edges, MemoryTable):
        return edges
    src, dst = edges.names
    if not (id_kind(src) and id_kind(dst)) or id_kind(src) & id_kind(dst):
        return edges
    remark = (
        f"{src!r} and {dst!r} are read as one type of node, so an id in both is one node. If they "
        f"are two types, pass the edges as {{({src!r}, 'to', {dst!r}): ...}}, or use --edge-type."
    )
    return replace(edges, guess=f"{edges.guess} {remark}".strip())


def pair_table(data: Any, name: str) -> StreamedTable:
    """A table of nodes and a value for each. A node may lack its value."""
    rows = open_rows(data)
    if len(rows.columns) != 2:
        raise InputError(
            f"{name} has the columns {list(rows.columns)}, but needs exactly two: the node, then "
            "its value. Select those two, or pass a Series indexed by node."
        )
    return StreamedTable(rows.flags_as_text(rows.columns[1]), list(rows.columns), lenient=True)
