"""Ids behind one interface, which can be dealt out and streamed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from shardviz.buckets.ids import integers
from shardviz.errors import InputError
from shardviz.io.names import find

CHUNK_IDS = 1 << 20
LEAST_CHUNK_ROWS = 1 << 13


class Column(NamedTuple):
    """One feature's ids, for some rows."""

    ids: torch.Tensor
    lengths: torch.Tensor | None  # None: one id a row
    missing: int = 0
    unsigned: bool = False

    @property
    def rows(self) -> int:
        return len(self.ids if self.lengths is None else self.lengths)

    def offsets(self, rows: Any) -> np.ndarray:
        """Where the ids of these rows start. A feature with a smaller batch has none at the end."""
        rows = np.minimum(rows, self.rows)
        if self.lengths is None:
            return rows
        ends = torch.cat([self.lengths.new_zeros(1), self.lengths]).cumsum(0)
        return ends[torch.from_numpy(rows)].cpu().numpy()

    def cut(self, rows: Sequence[int]) -> list["Column"]:
        """The pieces between these rows."""
        return [
            Column(
                self.ids[slice(*ids)], None if self.lengths is None else self.lengths[slice(*own)]
            )
            for own, ids in zip(pairwise(rows), pairwise(self.offsets(rows)), strict=True)
        ]

    def to(self, device: torch.device) -> "Column":
        def moved(values: torch.Tensor) -> torch.Tensor:
            return values.to(device, torch.int64).contiguous()

        lengths = None if self.lengths is None else moved(self.lengths)
        return self._replace(ids=moved(self.ids), lengths=lengths)


class Chunk(NamedTuple):
    part: int
    first_row: int  # within the share
    rows: int
    columns: dict[str, Column]


@dataclass(frozen=True)
class TensorPart:
    """Tensors, which stay on their device."""

    columns: Mapping[str, Column]

    def count(self) -> int:
        return max((column.rows for column in self.columns.values()), default=0)

    def integer_names(self) -> list[str]:
        return list(self.columns)

    def select(self, features: Sequence[str]) -> tuple["TensorPart", list[str]]:
        keys = {
            name: name if name in self.columns else find(name, list(self.columns), "the data")
            for name in features
        }
        chosen, used = {name: self.columns[key] for name, key in keys.items()}, set(keys.values())
        return TensorPart(chosen), [name for name in self.columns if name not in used]

    def part(self, index: int, parts: int) -> "TensorPart":
        rows = _slice(self.count(), index, parts)
        return TensorPart({name: column.cut(rows)[0] for name, column in self.columns.items()})

    def read(self, features: Sequence[str]) -> Iterator[dict[str, Column]]:
        step = max(CHUNK_IDS // len(features), LEAST_CHUNK_ROWS)
        rows = range(0, self.count() + step, step)
        for pieces in zip(*(self.columns[name].cut(rows) for name in features), strict=True):
            yield dict(zip(features, pieces, strict=True))


@dataclass(frozen=True)
class RowsPart:
    """Whatever the file reader takes."""

    rows: Any

    def count(self) -> int:
        return self.rows.count()

    def integer_names(self) -> list[str]:
        names = []
        for name in self.rows.id_columns():
            with suppress(InputError):  # it holds text
                self.rows.as_integers([name])
                names.append(name)
        return names

    def select(self, features: Sequence[str]) -> tuple["RowsPart", list[str]]:
        chosen = self.rows.select(features).as_integers()
        if len(chosen.columns) == len(self.rows.columns):
            return RowsPart(chosen), []
        return RowsPart(chosen), [
            one for one in self.rows.id_columns() if one not in chosen.columns
        ]

    def part(self, index: int, parts: int) -> "RowsPart":
        return RowsPart(self.rows.part(index, parts))

    def read(self, features: Sequence[str]) -> Iterator[dict[str, Column]]:
        names = {feature: self.rows.find(feature) for feature in features}
        for batch in self.rows.select(features).as_integers().batches():
            yield {feature: _column(batch[name], name) for feature, name in names.items()}


@dataclass(frozen=True)
class Share:
    """Rows in order. If `batched`, each part is one rank's batch for one step."""

    parts: Sequence[TensorPart | RowsPart] = field(repr=False)
    batched: bool
    unused: Sequence[str] = ()  # the id columns that `select` left out

    def integer_names(self) -> list[str]:
        """The columns that hold integer ids."""
        return self.parts[0].integer_names() if self.parts else []

    def select(self, features: Sequence[str]) -> "Share":
        """Only these features. One with no column is an error."""
        chosen = [part.select(features) for part in self.parts]
        unused = dict.fromkeys([*self.unused, *(name for _, names in chosen for name in names)])
        return replace(self, parts=[part for part, _ in chosen], unused=list(unused))

    def part(self, index: int, parts: int) -> "Share":
        if self.batched:
            return replace(self, parts=self.parts[slice(*_slice(len(self.parts), index, parts))])
        return replace(self, parts=[self.parts[0].part(index, parts)])

    def chunks(self, features: Sequence[str], device: torch.device) -> Iterator[Chunk]:
        first_row = 0
        for index, part in enumerate(self.parts):
            for columns in part.read(features):
                rows = max(column.rows for column in columns.values())
                if rows:
                    moved = {name: column.to(device) for name, column in columns.items()}
                    yield Chunk(index, first_row, rows, moved)
                first_row += rows


def _column(column: Any, name: str) -> Column:
    lengths = None if column.lengths is None else integers(column.lengths, name)
    ids = integers(column.values, f"The column {name!r}")
    return Column(ids, lengths, column.missing, column.unsigned)


def _slice(count: int, index: int, parts: int) -> tuple[int, int]:
    return count * index // parts, count * (index + 1) // parts
