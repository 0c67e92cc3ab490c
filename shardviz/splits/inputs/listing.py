"""A table with its meaning, and how tables are dealt out to ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

from shardviz.errors import InputError
from shardviz.io import names_files
from shardviz.runtime import PerRank, Team
from shardviz.splits.inputs.tables import Table


@dataclass(frozen=True, eq=False)
class Listing:
    """Nodes (one column), edges (two), or nodes and their labels (two)."""

    table: Table
    types: tuple[str, ...]  # the node type of each column that holds nodes
    _: KW_ONLY
    role: str  # "nodes", "edges", "labels" or a graph's "carried labels"; audits have more
    anchors: tuple[int, ...] = ()  # the columns whose nodes are split
    relation: str = ""
    split: str = ""  # in an audit
    known_nodes: tuple[tuple[str, int], ...] = ()  # by type, if a graph object said how many


@dataclass(frozen=True, eq=False)
class Piece:
    """The `index`-th of `parts` pieces of one argument."""

    content: Sequence[Listing] | Callable[[], Sequence[Listing]]  # a call, for a rank's own files
    index: int
    parts: int
    rows: Sequence[int] = ()  # of each whole listing, if the piece is a slice

    def listings(self) -> Iterator[tuple[Listing, int | None]]:
        """Each listing, with the number of rows that it is a slice of."""
        content = self.content() if callable(self.content) else self.content
        return zip_longest(content, self.rows)


Read = tuple[Any, Callable[[Any], Sequence[Listing]]]  # an argument, and how to read it


def lifted(data: Any) -> Any:
    """Turn a dict of PerRanks into a PerRank of dicts."""
    if not isinstance(data, Mapping):
        return data
    values = {key: lifted(value) for key, value in data.items()}
    sizes = {len(value) if isinstance(value, PerRank) else None for value in values.values()}
    if sizes <= {None}:
        return data
    if len(sizes) > 1:
        raise InputError(
            f"Of {list(data)}, either all must be PerRanks of one length, or none. "
            "Wrap each as sv.PerRank([...]), with an item for every rank."
        )
    return PerRank(
        dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)
    )


def deal_all(team: Team, reads: Sequence[Read]) -> list[list[Piece]]:
    """The shares for `team.run`: a piece of each argument."""
    pieces = [_deal(team, data, read) for data, read in reads]
    return [list(share) for share in zip(*pieces, strict=True)]


def _deal(team: Team, data: Any, read: Callable[[Any], Sequence[Listing]]) -> list[Piece]:
    indices = team.deal(PerRank(range(team.size)), lambda *_: None)
    if team.in_job or isinstance(data, PerRank):
        items = team.deal(data, lambda *_: None)
        return [
            Piece(partial(read, item) if _holds_files(item) else read(item), index, team.size)
            for index, item in zip(indices, items, strict=True)
        ]
    listings = read(data)
    rows = [listing.table.count() for listing in listings]
    return [
        Piece(
            [replace(one, table=one.table.part(index, team.size)) for one in listings],
            index,
            team.size,
            rows,
        )
        for index in indices
    ]


def _holds_files(data: Any) -> bool:
    return any(map(_holds_files, data.values())) if isinstance(data, Mapping) else names_files(data)
