"""An owner's account of its edges. An edge and its reverse meet at the owner of the lesser end."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardviz.collectives import rank_and_size
from shardviz.splits.arrays import distinct_rows, joined, order
from shardviz.splits.audits.reading import AuditReading, ItemType
from shardviz.splits.on_rank.ledger import mask_counts
from shardviz.splits.on_rank.owners import MOST_LISTED, Meeting, Owners, in_several

ROLES = ("items", "negatives", "messages", "edges")
ITEM, NEGATIVE, MESSAGE, _ = range(len(ROLES))
LISTS = ("conflicts", "false_negatives", "exposed", "reversed")


class EdgeLedger:
    """Made on every rank. A row's tag is `(rank * splits + split) * len(ROLES) + role`."""

    def __init__(self, reading: AuditReading, edge_type: ItemType, undirected: bool) -> None:
        self._reading, self._type, self._undirected = reading, edge_type, undirected
        self._rank, size = rank_and_size(reading.group)
        self._names = reading.splits + reading.negative_splits
        self._room = dict.fromkeys(LISTS, MOST_LISTED // size)
        self._listed: dict[str, list[list[Tensor]]] = defaultdict(list)
        self._found, self._masks = Counter[str](), Counter[int]()
        self._held = torch.zeros(size * len(self._names), dtype=torch.int64, device=reading.device)
        *keys, tags = self._own_rows()
        for meeting in Owners(reading.group, keys[0]).meet(keys, tags):
            self._enter(meeting)

    def _own_rows(self) -> list[Tensor]:
        """(lesser end, greater end, whether that is the reverse, tag), by lesser end."""
        sources, targets, tags = [], [], []
        for (role, split), pile in self._reading.piles.pop(self._type, {}).items():
            src, dst = pile.columns()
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

    def _enter(self, arrows: Meeting) -> None:
        pairs = Meeting(arrows.keys[:2], arrows.tags)
        edges = pairs if self._undirected else arrows
        claims, roles = arrows.tags // len(ROLES), arrows.tags % len(ROLES)
        splits = claims % len(self._names)

        def masks(meeting: Meeting, role: int) -> Tensor:
            return meeting.masks(splits.where(roles == role, -1), len(self._names))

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
        offences = {
            "conflicts": (edges, is_item & in_several(held)[edges.item]),
            "false_negatives": (edges, (roles == NEGATIVE) & is_real),
            "exposed": (edges, is_item & is_held_out & has_split(masks(edges, MESSAGE))),
            "reversed": (pairs, is_reversed),
        }
        for name, (meeting, rows) in offences.items():
            self._list(name, meeting, rows, arrows.keys[2], is_reversed)

    def _list(
        self, name: str, meeting: Meeting, offends: Tensor, flips: Tensor, is_reversed: Tensor
    ) -> None:
        """Count the items that have an offending row, and keep such rows while there is room."""
        items = meeting.any(offends)
        self._found[name] += int(items.sum())
        rows = meeting.rows_of(items, self._room[name])
        self._room[name] -= len(rows)
        rows = rows[offends[rows]]
        item, claims = meeting.item[rows], meeting.tags[rows] // len(ROLES)
        # An edge is written the way round in which the first of its splits has it.
        votes = (claims % len(self._names) * 2 + flips[rows]).long()
        first = torch.zeros_like(meeting.starts).scatter_reduce_(
            0, item, votes, "amin", include_self=False
        )
        is_flipped, (low, high) = first[item] % 2 == 1, (key[rows] for key in meeting.keys[:2])
        src, dst = low.where(~is_flipped, high), high.where(~is_flipped, low)
        self._listed[name].append(distinct_rows(src, dst, claims.long(), is_reversed[rows].long()))

    def summary(self) -> dict[str, Any]:
        """On every rank: what it sends to the report."""
        held = self._held.view(-1, len(self._names))[:, : len(self._reading.splits)]
        return {
            "masks": dict(self._masks),
            "found": {name: self._found[name] for name in LISTS},
            "held": held.cpu().numpy(),
            **{name: self._spelled(name) for name in LISTS},
        }

    def _spelled(self, name: str) -> dict[str, np.ndarray]:
        src, dst, tag, is_reversed = map(torch.cat, zip(*self._listed[name], strict=True))
        names, group = self._reading.names, self._reading.group
        return {
            "src": names[self._type[0]].spell(src, group),
            "dst": names[self._type[2]].spell(dst, group),
            "reversed": is_reversed.bool().cpu().numpy(),
            "tag": tag.cpu().numpy(),
        }


def training_split(splits: list[str]) -> int:
    """The split that is named like "train", or else the first."""
    return next((index for index, name in enumerate(splits) if "train" in name.lower()), 0)
