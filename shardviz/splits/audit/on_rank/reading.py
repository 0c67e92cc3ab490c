"""From a rank's shares to the distinct nodes or edges that it has in each split."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardviz.collectives import all_gather, together
from shardviz.collectives.groups import Group
from shardviz.errors import InputError
from shardviz.ids import Ids
from shardviz.ids.sets import DistinctBuffer, distinct, where
from shardviz.splits.model.graph import NODE, PLAIN_EDGE
from shardviz.splits.model.inputs import ArgumentShare, Listing
from shardviz.splits.on_rank.names import IdNames
from shardviz.splits.on_rank.reading import ShareReading, union

MOST_SPLITS = 62  # a bit each, in an int64
USUAL_ORDER = ("train", "val", "dev", "test")

ItemType = tuple[str, ...]  # (node type,) or an edge type


class AuditReading(ShareReading):
    """Made on every rank. `splits` and `item_types` are then the same everywhere."""

    def __init__(self, shares: Sequence[ArgumentShare], group: Group) -> None:
        super().__init__(group)
        # By type, and then by role and split.
        self.held: dict[ItemType, DistinctBuffer[tuple[str, str]]] = defaultdict(DistinctBuffer)
        self.rows = Counter[tuple[ItemType, str]]()  # by type and split, with repeats
        self.splits: list[str] = []
        self.negative_splits: list[str] = []
        self._has_split_column = False
        with together(group):
            for source in self.sources(shares):
                self._read(source.listing)
        self.agree()
        self._settle()

    def _read(self, listing: Listing) -> None:
        width = len(listing.types)
        if listing.role == "items" and not listing.split:
            self._has_split_column = True
        else:
            self._add(listing, [])
        for batch in self.batches(listing):
            for part, columns in _by_split(listing, batch.columns[:width], batch.columns[width:]):
                self._add(part, columns)

    def _add(self, listing: Listing, columns: Sequence[Ids]) -> None:
        role, split, types = listing.role, listing.split, listing.types
        item_type = types if len(types) == 1 else (types[0], listing.relation, types[1])
        if role in ("items", "negatives"):
            known = self.splits if role == "items" else self.negative_splits
            known += [split] * (split not in known)
            _check_split_count(known)
        if role == "items":
            self.rows[item_type, split] += len(columns[0]) if columns else 0
        if not columns:
            return
        for name, ids in zip(types, columns, strict=True):
            self.names.setdefault(name, IdNames(name)).note(ids)
        keys = [ids.keys.to(self.device, torch.int64) for ids in columns]
        self.held[item_type].add((role, "" if role == "nodes" else split), keys)

    def _settle(self) -> None:
        given = [(item_type, role) for item_type, buffer in self.held.items() for role, _ in buffer]
        mine = self.splits, self.negative_splits, [item_type for item_type, _ in self.rows], given
        splits, negative, named, given = map(union, zip(*all_gather(mine, self.group), strict=True))
        if not self.names:
            raise InputError(
                "The dict names no splits. Pass one such as {'train': ..., 'test': ...}."
            )
        has_split_column = any(all_gather(self._has_split_column, self.group))
        self.splits = sorted(splits, key=_usual_place) if has_split_column else splits
        self.negative_splits = [name for name in negative if name not in splits]
        _check_split_count(self.splits + self.negative_splits)
        filled = (
            [item_type for item_type, role in given if role == "items"] or named[:1] or [(NODE,)]
        )
        self.of_edges = len(filled[0]) > 1
        _check_kinds(self.of_edges, given, bool(self.labels))
        others = [item_type for item_type, role in given if role in ("nodes", "negatives")]
        self.item_types: list[ItemType] = union([filled, others])
        self.match_labels([item_type[0] for item_type in self.item_types])

    def graph_nodes(self, node_type: str) -> Tensor:
        """The nodes that this rank knows the graph to have, ascending."""
        parts = [torch.empty(0, dtype=torch.int64, device=self.device)]
        for item_type, buffer in self.held.items():
            held = buffer.columns()
            for columns in filter(None, (held.get(("nodes", "")), held.get(("edges", "")))):
                ends = zip(item_type[::2], columns, strict=True)
                parts += [keys for name, keys in ends if name == node_type]
        return distinct(*parts)


def _check_kinds(of_edges: bool, given: Sequence[tuple[ItemType, str]], has_labels: bool) -> None:
    """Refuse inputs that would never be compared, and so would pass unchecked."""
    roles, types = {role for _, role in given}, union([[item_type for item_type, _ in given]])
    if len({len(item_type) for item_type, role in given if role == "items"}) > 1:
        raise InputError("Some splits hold nodes and others edges. Audit each kind by itself.")
    if not of_edges and "negatives" in roles:
        raise InputError("negatives= are edges, but these splits hold nodes. Leave it out.")
    if of_edges and (has_labels or "nodes" in roles):
        raise InputError(
            "nodes= and labels= are for splits of nodes, but these hold edges. Leave them out."
        )
    if len({item_type in ((NODE,), PLAIN_EDGE) for item_type in types}) > 1:
        raise InputError(
            f"Some of the input has types and some has none ({', '.join(map(str, types[:6]))}). "
            "Give the splits, nodes=, edges= and negatives= each as a dict by type."
        )


def _by_split(
    listing: Listing, ids: Sequence[Ids], keys: Sequence[Ids]
) -> Iterator[tuple[Listing, Sequence[Ids]]]:
    """Divide a batch by its column of splits and then that of types, if it has them."""
    if not keys:
        yield listing, ids
        return
    first, *rest = keys
    values = distinct(first.keys)
    _check_split_count(values)
    for value in values:
        rows: np.ndarray = where(first.keys == value).numpy()
        name = str(first[rows[:1]].spelled()[0])
        part = (
            replace(listing, types=(name,))
            if listing.split
            else replace(listing, split=name or "''")
        )
        yield from _by_split(part, [one[rows] for one in ids], [one[rows] for one in rest])


def _check_split_count(splits: Sequence[str] | Tensor) -> None:
    if len(splits) > MOST_SPLITS:
        raise InputError(
            f"There are over {MOST_SPLITS} splits, the limit. Pass a dict from each split's name "
            "to its ids, not from ids to splits."
        )


def _usual_place(split: str) -> tuple[int, str]:
    places = (place for place, start in enumerate(USUAL_ORDER) if split.lower().startswith(start))
    return next(places, len(USUAL_ORDER)), split
