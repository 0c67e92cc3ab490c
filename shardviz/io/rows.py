"""Rows of ids from one or more sources: named, counted, split into ranks' shares and streamed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa

from shardviz.errors import InputError
from shardviz.io import names
from shardviz.io.formats.source import Chunk, Source
from shardviz.io.ids import IdColumn, convert, join, to_arrow
from shardviz.io.inference import ColumnType, id_columns, infer_type
from shardviz.io.parsing import BadId
from shardviz.io.times import TIME_KINDS, read_times, time_kind


@dataclass(frozen=True)
class SourceShare:
    """What a share holds of one source. Without a `stop` it is every row, not yet counted."""

    source: Source
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Rows:
    """A table whose cells are read only when asked for. Files pickle as their paths and offsets."""

    name: str  # for messages
    columns: list[str]
    _all_columns: list[str]
    _shares: Sequence[SourceShare]
    first_row: int = 0
    _types: dict[str, ColumnType] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Rows of {self.name}: {', '.join(self.columns)}>"

    def find(self, name: str | int) -> str:
        """The column's own name, forgiving case and spaces. A number is a position."""
        return names.find(name, self.columns, self.name)

    def id_columns(self) -> list[str]:
        """The columns that look like ids, by their names and first rows."""
        source = self._shares[0].source
        own = {self._own_name(source, name): name for name in self.columns}
        chosen = id_columns(source, {key: self._column(name) for key, name in own.items()})
        return [own[key] for key in chosen]

    def dtype(self, name: str) -> str:
        """What every batch of the column holds: "int32", "int64" or "string"."""
        return self._column(self.find(name)).dtype

    def is_hex(self, name: str) -> bool | None:
        """Whether the column is read as hexadecimal; None if it is not, but might be meant so."""
        column = self._column(self.find(name))
        return None if column.may_be_hex else column.id_format.kind == "hex"

    def count(self) -> int:
        """The number of rows. A text file is scanned once for it."""
        return sum(stop - start for _, start, stop in self._counted())

    def select(self, columns: Iterable[str | int]) -> Self:
        """Only these columns, each once, under their own names."""
        chosen = list(dict.fromkeys(map(self.find, columns)))
        return replace(self, columns=chosen, _types={c: self._column(c) for c in chosen})

    def as_integers(self, columns: Iterable[str] | None = None) -> Self:
        """Read these columns' strings as decimal or hexadecimal ids, and refuse other text."""
        types = {name: self._column(name) for name in self.columns}
        for name in self.columns if columns is None else map(self.find, columns):
            column = types[name]
            if column.dtype != "string":
                continue
            if column.resembles == "text":
                raise InputError(
                    f"{self.name}: column {name!r} holds text, where integer ids are needed. Use "
                    "the ids that your model looks up, or choose another column; for hexadecimal "
                    "ids in a file, pass sv.File(path, ids='hex')."
                )
            id_format = replace(column.id_format, kind=column.resembles)
            types[name] = replace(column, id_format=id_format, dtype="int64")
        return replace(self, _types=types)

    def flags_as_text(self, name: str) -> Self:
        """If the column holds booleans, which are labels but no ids, read them as text."""
        source = self._shares[0].source
        if source.type(self._own_name(source, name)) != pa.bool_():
            return self
        return self.read_as(name, "text")

    def is_zero_padded(self, name: str) -> bool:
        """Whether a text file's column starts with ids such as 007, of no stated kind."""
        source = self._shares[0].source
        if source.typed or source.options.ids is not None:
            return False
        cells = source.sample(self._own_name(source, name)).drop_null().to_pylist()
        return any(str(cell).isdigit() and str(cell)[:-1].startswith("0") for cell in cells)

    def time_kind(self, name: str) -> str:
        """What the column's times are, of `times.TIME_KINDS`."""
        source = self._shares[0].source
        try:
            return time_kind(source.sample(self._own_name(source, name)))
        except BadId as bad:
            problem = "is unlike the other times, so they cannot be ordered. Give all one type"
            raise BadId(bad.value, problem).at(f"{self.name}, column {name!r}") from None

    def read_as(self, name: str, kind: str) -> Self:
        """Read the column as "text", or as times of a `time_kind`, which may give float64."""
        column = self._column(name)
        id_format = replace(column.id_format, kind=kind, listed=False)
        column = replace(column, id_format=id_format, dtype="string" if kind == "text" else "int64")
        return replace(self, _types={**self._types, name: column})

    def part(self, index: int, parts: int) -> Self:
        """A rank's share: rows `count * index // parts` up to `count * (index + 1) // parts`."""
        count = self.count()
        return self.slice(count * index // parts, count * (index + 1) // parts)

    def slice(self, start: int, stop: int) -> Self:
        """Rows `start` up to `stop`. It holds nothing of other rows and columns."""
        types = {name: self._column(name) for name in self.columns}
        shares, offset = [], 0
        for source, first, last in self._counted():
            low, high = first + max(start - offset, 0), min(first + stop - offset, last)
            offset += last - first
            if low < high:
                shares.append(self._share_of(source, low, high))
        shares = shares or [self._share_of(self._shares[0].source, 0, 0)]
        return replace(self, _shares=shares, first_row=self.first_row + start, _types=types)

    def batches(self) -> Iterator[dict[str, IdColumn]]:
        """The rows in order, about a million ids at a time. No rows give no batch."""
        for share in self._shares:
            if share.start == share.stop or not self.columns:
                continue
            for chunk in share.source.chunks(
                self._own_names(share.source), share.start, share.stop
            ):
                cells = zip(self.columns, chunk.cells, strict=True)
                yield {name: self._ids(name, values, chunk) for name, values in cells}

    def read(self) -> dict[str, IdColumn]:
        """All the rows as one batch."""
        batches = list(self.batches())
        return {
            name: join([batch[name] for batch in batches] or [self._no_ids(name)])
            for name in self.columns
        }

    def _no_ids(self, name: str) -> IdColumn:
        dtype = self.dtype(name)
        return IdColumn(pa.array([], "large_string") if dtype == "string" else np.empty(0, dtype))

    def _ids(self, name: str, cells: object, chunk: Chunk) -> IdColumn:
        column = self._column(name)
        try:
            if column.id_format.kind in TIME_KINDS:
                return IdColumn(read_times(to_arrow(cells), column.id_format))
            ids = convert(cells, column.id_format)
        except BadId as bad:
            raise bad.at(f"{chunk.place(bad.row)}, column {name!r}") from None
        return ids if len(ids.values) else replace(ids, values=self._no_ids(name).values)

    def _column(self, name: str) -> ColumnType:
        if name not in self._types:
            sources = [share.source for share in self._shares]
            self._types[name] = infer_type([(s, self._own_name(s, name)) for s in sources])
        return self._types[name]

    def _own_name(self, source: Source, name: str) -> str:
        """What one of the files calls the column. Often only the first has a header."""
        if not source.named and len(source.columns) == len(self._all_columns):
            return source.columns[self._all_columns.index(name)]
        return names.find(name, source.columns, source.name)

    def _own_names(self, source: Source) -> list[str]:
        return [self._own_name(source, name) for name in self.columns]

    def _counted(self) -> Iterator[tuple[Source, int, int]]:
        for share in self._shares:
            source, stop = share.source, share.stop
            yield (
                source,
                share.start,
                source.count(self._own_names(source)) if stop is None else stop,
            )

    def _share_of(self, source: Source, start: int, stop: int) -> SourceShare:
        return SourceShare(source.share(self._own_names(source), start, stop), start, stop)
