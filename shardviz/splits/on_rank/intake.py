"""Streaming a rank's pieces: what an analysis and an audit both keep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardviz.collectives import all_gather, group_device
from shardviz.collectives.groups import Group
from shardviz.errors import InputError
from shardviz.runtime import set_progress
from shardviz.splits.ids import NODE
from shardviz.splits.inputs.listing import Listing, Piece
from shardviz.splits.inputs.tables import Batch, StreamedTable
from shardviz.splits.on_rank.agreement import agreed_form
from shardviz.splits.on_rank.labels import Labels
from shardviz.splits.on_rank.names import Names

READING = 0.7  # about how much of the whole work it is


@dataclass(frozen=True, eq=False)
class Source:
    """A listing as one piece has it. It is a slice of `rows` rows, if those are known."""

    listing: Listing
    piece: Piece
    rows: int | None


class Intake:
    """Ids' names and labels by node type, and what could not be read."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.device = group_device(group)
        self.names: dict[str, Names] = {}
        self.labels: dict[str, Labels] = {}
        self.missing = 0
        self.guesses: set[str] = set()
        self._due = self._done = 0
        self._places: dict[tuple[str, bool | None], str] = {}  # by node type and `Rows.is_hex`
        self._were_labels_given = False  # rather than found on a graph

    def sources(self, pieces: Sequence[Piece]) -> Iterator[Source]:
        """The listings of nodes and edges. Those of labels are read on the way."""
        self._due = sum(sum(piece.rows) // piece.parts for piece in pieces)
        for piece in pieces:
            for listing, rows in piece.listings():
                self._refuse_mixed_radix(listing)
                if listing.role in ("labels", "carried labels"):
                    self._were_labels_given |= listing.role == "labels"
                    self._read_labels(listing)
                    continue
                for node_type in listing.types:
                    self.names.setdefault(node_type, Names(node_type))
                self.guesses.add(listing.table.guess)
                yield Source(listing, piece, rows)

    def batches(self, listing: Listing) -> Iterator[Batch]:
        for batch in listing.table.batches():
            self.missing += batch.missing
            yield batch
            self._done += batch.rows
            set_progress(READING * self._done / max(self._due, self._done, 1) * bool(self._due))

    def _refuse_mixed_radix(self, listing: Listing) -> None:
        """The same digits would be two different nodes, and so hide a leak."""
        if not isinstance(table := listing.table, StreamedTable):
            return
        for node_type, column in zip(listing.types, table.names, strict=False):
            self._places[node_type, table.rows.is_hex(column)] = f"{table.rows.name} ({column!r})"
            sure, unsure = (self._places.get((node_type, is_hex)) for is_hex in (True, None))
            if sure and unsure:
                raise InputError(
                    f"The ids in {sure} are hexadecimal, and those in {unsure} could be either "
                    "that or decimal. Say which with sv.File(path, ids='hex') or ids='integer'."
                )

    def _read_labels(self, listing: Listing) -> None:
        labels = self.labels.setdefault(listing.types[0], Labels(self.device))
        for batch in listing.table.batches():
            labels.add(batch)

    def remarks(self) -> dict[str, Any]:
        return {"missing": self.missing, "guesses": sorted(self.guesses - {""})}

    def agree(self) -> None:
        """On every rank: come to the same node types, in the same order, with the same forms."""
        own_forms = {name: names.form for name, names in self.names.items()}
        mine = own_forms, list(self.labels), self._were_labels_given
        forms, labelled, were_given = zip(*all_gather(mine, self.group), strict=True)
        self._were_labels_given = any(were_given)
        self.names = {name: self.names.get(name) or Names(name) for name in union(forms)}
        for name, names in self.names.items():
            form = agreed_form([one.get(name) for one in forms], name, exact=False)
            names.publish(form, self.group)
        self.labels = {
            name: self.labels.get(name) or Labels(self.device) for name in union(labelled)
        }

    def match_labels(self, node_types: Sequence[str]) -> None:
        """Labels without a type belong to the only type there is; others must name theirs."""
        if list(self.labels) == [NODE] and len(node_types) == 1:
            self.labels = {node_types[0]: self.labels[NODE]}
        if self._were_labels_given and not self.labels.keys() & self.names.keys():
            raise InputError(
                f"labels= is for the node types {list(self.labels)}, but the types here are "
                f"{list(node_types)}. Pass a dict from node type to labels."
            )


def union(collections: Sequence) -> list:
    """Each item once, in the order in which ranks name them."""
    return list(dict.fromkeys(item for collection in collections for item in collection))
