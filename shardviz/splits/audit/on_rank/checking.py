"""What each rank runs for `audit`: owners find the nodes or edges that offend."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shardviz.collectives import all_gather, rank_and_size
from shardviz.collectives.groups import Group
from shardviz.ids.sets import distinct, distinct_rows, find, joined, order
from shardviz.splits.audit.model import AuditCheck
from shardviz.splits.audit.on_rank.reading import AuditReading, ItemType
from shardviz.splits.model.graph import PLAIN_EDGE
from shardviz.splits.model.inputs import ArgumentShare
from shardviz.splits.on_rank.agreement import require_same_options
from shardviz.splits.on_rank.owners import (
    MOST_LISTED,
    HeldClaims,
    KeyGroups,
    OwnedNodes,
    Owners,
    in_several,
    mask_counts,
)
from shardviz.splits.on_rank.summaries import ClassCounts, NodeClaims

ROLES = ("items", "negatives", "messages", "edges")
ITEM, NEGATIVE, MESSAGE, _ = range(len(ROLES))
LISTS: tuple[AuditCheck, ...] = ("conflicts", "false_negatives", "exposed", "reversed")


@dataclass(frozen=True, eq=False)
class EdgeClaims:
    """A row for each rank's word on each edge. The rows of an edge are side by side."""

    src: np.ndarray
    dst: np.ndarray
    is_reversed: np.ndarray
    tags: np.ndarray


@dataclass(frozen=True, eq=False)
class NodeOffenders:
    conflicts: NodeClaims
    unassigned: np.ndarray


@dataclass(frozen=True, eq=False)
class ItemTypeSummary:
    """What one rank says of one node type or edge type. It counts the items that it owns."""

    masks: dict[int, int]  # items by their set of splits
    found: dict[AuditCheck, int]
    held: np.ndarray  # items by rank and split
    rows: list[int]  # that this rank read, by split, with repeats
    nodes: NodeOffenders | None = None
    edges: dict[AuditCheck, EdgeClaims] = field(default_factory=dict)
    classes: ClassCounts | None = None


@dataclass(frozen=True, eq=False)
class AuditSummary:
    """One rank's part of an `AuditReport`."""

    types: dict[str, ItemTypeSummary]
    of_edges: bool
    splits: list[str]
    negative_splits: list[str]
    missing: int
    guesses: set[str]


def inspect(shares: Sequence[ArgumentShare], undirected: bool, *, group: Group) -> AuditSummary:
    """This rank's part of the report."""
    require_same_options(all_gather(f"undirected={undirected}", group))
    reading = AuditReading(shares, group)
    types = {
        _type_name(item_type): OwnedEdges(reading, item_type, undirected).summary()
        if reading.of_edges
        else _node_summary(reading, item_type)
        for item_type in reading.item_types
    }
    return AuditSummary(
        types,
        reading.of_edges,
        reading.splits,
        reading.negative_splits,
        reading.missing,
        reading.guesses,
    )


def _type_name(item_type: ItemType) -> str:
    """A node type as it is, and an edge type as PyG joins it."""
    return "edge" if item_type == PLAIN_EDGE else "__".join(item_type)


def _node_summary(reading: AuditReading, item_type: ItemType) -> ItemTypeSummary:
    (name,), group, splits = item_type, reading.group, reading.splits
    rank, size = rank_and_size(group)
    keys, tags = [], []
    for (role, split), columns in reading.held[item_type].columns().items():
        if role == "items":
            keys += columns
            tags.append(torch.full_like(keys[-1], rank * len(splits) + splits.index(split)))
    owned = OwnedNodes(HeldClaims.of(keys, tags, reading.device), size, len(splits), group)
    arrived = (distinct(known) for (known,) in owned.owners.deliver(reading.graph_nodes(name)))
    unassigned = torch.cat([known[~find(owned.nodes, known)[1]] for known in arrived])
    names = reading.names[name]
    return ItemTypeSummary(
        masks=mask_counts(owned.masks),
        found={"conflicts": len(owned.conflicts()), "unassigned": len(unassigned)},
        held=owned.held.cpu().numpy(),
        rows=[reading.rows[item_type, split] for split in splits],
        nodes=NodeOffenders(
            owned.listed_conflicts(names), names.spell(unassigned[: MOST_LISTED // size], group)
        ),
        classes=reading.count_classes(name, owned, splits),
    )


class OwnedEdges:
    """The edges that a rank owns. An edge and its reverse meet at the owner of the lesser end.

    It is made on every rank. A row's tag is `(rank * splits + split) * len(ROLES) + role`.
    """

    def __init__(self, reading: AuditReading, edge_type: ItemType, undirected: bool) -> None:
        self._reading, self._type, self._undirected = reading, edge_type, undirected
        self._rank, size = rank_and_size(reading.group)
        self._names = reading.splits + reading.negative_splits
        self._room = dict.fromkeys(LISTS, MOST_LISTED // size)
        self._listed: dict[str, list[list[Tensor]]] = defaultdict(list)
        self._found, self._masks = Counter[str](), Counter[int]()
        self._held = torch.zeros(size * len(self._names), dtype=torch.int64, device=reading.device)
        *keys, tags = self._own_rows()
        for groups in Owners(reading.group, keys[0]).grouped(keys, tags):
            self._count(groups)

    def _own_rows(self) -> list[Tensor]:
        """(lesser end, greater end, whether that is the reverse, tag), by lesser end."""
        sources, targets, tags = [], [], []
        for (role, split), (src, dst) in self._reading.held[self._type].take().items():
            claim = self._rank * len(self._names) + (
                0 if role == "edges" else self._names.index(split)
            )
            sources.append(src)
            targets.append(dst)
            tags.append(torch.full_like(src, claim * len(ROLES) + ROLES.index(role)))
        src, dst, tag = (joined(parts, self._reading.device) for parts in (sources, targets, tags))
        is_flipped = (src > dst) & (self._type[0] == self._type[2])
        low, high = src.where(~is_flipped, dst), dst.where(~is_flipped, src)
        rows = order(low)
        return [low[rows], high[rows], is_flipped[rows].byte(), tag[rows].int()]

    def _count(self, arrows: KeyGroups) -> None:
        pairs = KeyGroups(arrows.keys[:2], arrows.tags)
        edges = pairs if self._undirected else arrows
        claims, roles = arrows.tags // len(ROLES), arrows.tags % len(ROLES)
        splits = claims % len(self._names)

        def masks(groups: KeyGroups, role: int) -> Tensor:
            return groups.masks(splits.where(roles == role, -1), len(self._names))

        def has_split(bits: Tensor) -> Tensor:
            return (bits[edges.item] >> splits) & 1 == 1

        held, is_item = masks(edges, ITEM), roles == ITEM
        self._masks.update(mask_counts(held[held != 0]))
        _, claim = distinct_rows(edges.item[is_item], claims[is_item].long())
        self._held += claim.bincount(minlength=len(self._held))

        is_repeated = pairs.any(in_several(masks(arrows, ITEM))[arrows.item])
        is_reversed = (in_several(masks(pairs, ITEM)) & ~is_repeated)[pairs.item] & is_item
        is_real = edges.any(roles != NEGATIVE)[edges.item]
        is_held_out = splits != training_split(self._reading.splits)
        offences: dict[AuditCheck, tuple[KeyGroups, Tensor]] = {
            "conflicts": (edges, is_item & in_several(held)[edges.item]),
            "false_negatives": (edges, (roles == NEGATIVE) & is_real),
            "exposed": (edges, is_item & is_held_out & has_split(masks(edges, MESSAGE))),
            "reversed": (pairs, is_reversed),
        }
        for name, (groups, rows) in offences.items():
            self._list(name, groups, rows, arrows.keys[2], is_reversed)

    def _list(
        self,
        name: AuditCheck,
        groups: KeyGroups,
        offends: Tensor,
        flips: Tensor,
        is_reversed: Tensor,
    ) -> None:
        """Count the items that have an offending row, and keep such rows while there is room."""
        items = groups.any(offends)
        self._found[name] += int(items.sum())
        rows = groups.rows_of(items, self._room[name])
        self._room[name] -= len(rows)
        rows = rows[offends[rows]]
        item, claims = groups.item[rows], groups.tags[rows] // len(ROLES)
        # An edge is written the way round in which the first of its splits has it.
        votes = (claims % len(self._names) * 2 + flips[rows]).long()
        first = torch.zeros_like(groups.starts).scatter_reduce_(
            0, item, votes, "amin", include_self=False
        )
        is_flipped, (low, high) = first[item] % 2 == 1, (key[rows] for key in groups.keys[:2])
        src, dst = low.where(~is_flipped, high), high.where(~is_flipped, low)
        self._listed[name].append(distinct_rows(src, dst, claims.long(), is_reversed[rows].long()))

    def summary(self) -> ItemTypeSummary:
        """On every rank: what it sends to the report."""
        reading = self._reading
        held = self._held.view(-1, len(self._names))[:, : len(reading.splits)]
        return ItemTypeSummary(
            masks=dict(self._masks),
            found={name: self._found[name] for name in LISTS},
            held=held.cpu().numpy(),
            rows=[reading.rows[self._type, split] for split in reading.splits],
            edges={name: self._spelled(name) for name in LISTS},
        )

    def _spelled(self, name: AuditCheck) -> EdgeClaims:
        src, dst, tag, is_reversed = map(torch.cat, zip(*self._listed[name], strict=True))
        names, group = self._reading.names, self._reading.group
        return EdgeClaims(
            names[self._type[0]].spell(src, group),
            names[self._type[2]].spell(dst, group),
            is_reversed.bool().cpu().numpy(),
            tag.cpu().numpy(),
        )


def training_split(splits: list[str]) -> int:
    """The split that is named like "train", or else the first."""
    return next((index for index, name in enumerate(splits) if "train" in name.lower()), 0)
