"""Each rank splits its own nodes; then the nodes' owners compare what the ranks decided."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardviz.collectives import all_gather, rank_and_size, together
from shardviz.collectives.groups import Group
from shardviz.splits.arrays import joined, order, where
from shardviz.splits.hashing import Extent, Hashed, widest
from shardviz.splits.on_rank.names import Names
from shardviz.splits.on_rank.owners import MOST_LISTED, Meeting, Owners, in_several
from shardviz.splits.rule import SPLITS, Rule, Thresholds


@dataclass(frozen=True, eq=False)
class Claims:
    """That holder `tag // splits` puts the node `key` in split `tag % splits`. Keys ascend."""

    keys: Tensor
    tags: Tensor

    @classmethod
    def of(cls, keys: Sequence[Tensor], tags: Sequence[Tensor], device: torch.device) -> "Claims":
        """Merge runs whose keys each ascend."""
        all_keys, all_tags = joined(keys, device).long(), joined(tags, device).int()
        if len(keys) < 2:
            return cls(all_keys, all_tags)
        rows = order(all_keys)
        return cls(all_keys[rows], all_tags[rows])


@dataclass(frozen=True, eq=False)
class Decision:
    claims: Claims
    extent: Extent | None
    thresholds: dict[int, Thresholds | None]  # by holder


def decide(held: dict[int, Tensor], rule: Rule, device: torch.device, group: Group) -> Decision:
    """On every rank: split each holder's keys, just as `split_nodes` would on that holder."""
    with together(group):  # the user's hash may raise
        hashed = {holder: Hashed(keys, rule) for holder, keys in held.items()}
    extent = widest(all_gather(widest(one.extent for one in hashed.values()), group))
    tags, thresholds = [], {}
    for holder in held:
        labels, thresholds[holder] = hashed.pop(holder).label(extent)
        tags.append(labels.int().add_(holder * len(SPLITS)))
    return Decision(Claims.of(list(held.values()), tags, device), extent, thresholds)


class Ledger:
    """An owner's account of its nodes, made on every rank from all ranks' claims.

    `nodes` ascend; `masks` has a bit for each split that some rank puts the node in.
    """

    def __init__(self, claims: Claims, world_size: int, splits: int, group: Group) -> None:
        self.splits, self._group = splits, group
        self.owners = Owners(group, claims.keys)
        self.held = claims.keys.new_zeros((world_size, splits))  # nodes by holder and split
        self.shared = claims.keys.new_zeros(world_size)  # by holder: those on another too
        self.conflicted = claims.keys.new_zeros(world_size)
        self.shared_nodes = 0
        self._listed: list[tuple[Tensor, Tensor]] = []
        self._room = MOST_LISTED // rank_and_size(group)[1]
        rounds = [self._enter(one) for one in self.owners.meet([claims.keys], claims.tags)]
        self.nodes, self.masks = map(torch.cat, zip(*rounds, strict=True))

    def _enter(self, meeting: Meeting) -> tuple[Tensor, Tensor]:
        holders, splits = meeting.tags // self.splits, meeting.tags % self.splits
        masks = meeting.masks(splits, self.splits)
        is_conflict = in_several(masks)
        is_shared = meeting.any(holders != holders[meeting.starts][meeting.item])
        self.held += meeting.tags.bincount(minlength=self.held.numel()).view_as(self.held)
        self.shared_nodes += int(is_shared.sum())
        self.shared += holders[is_shared[meeting.item]].bincount(minlength=len(self.shared))
        if is_conflict.any():
            in_conflict = holders[is_conflict[meeting.item]]
            self.conflicted += in_conflict.bincount(minlength=len(self.shared))
        rows = meeting.rows_of(is_conflict, self._room)
        self._room -= len(rows)
        self._listed.append((meeting.keys[0][rows], meeting.tags[rows]))
        return meeting.keys[0][meeting.starts], masks

    def conflicts(self) -> Tensor:
        return self.nodes[in_several(self.masks)]

    def telling_conflicts(self, most: int) -> list[int]:
        """On every rank: the same few conflicts, first those in train, whose harm is plainest."""
        rows = where(in_several(self.masks))
        rows = rows[order(~self.masks[rows] & 1)[:most]]
        mine = list(zip((~self.masks[rows] & 1).tolist(), self.nodes[rows].tolist(), strict=True))
        ranked = sorted(pair for part in all_gather(mine, self._group) for pair in part)
        return [key for _, key in ranked[:most]]

    def summary(self, names: Names) -> dict[str, Any]:
        """On every rank: what it sends to the report."""
        keys, tags = map(torch.cat, zip(*self._listed, strict=True))
        return {
            "masks": mask_counts(self.masks),
            "shared_nodes": self.shared_nodes,
            "by_rank": torch.column_stack([self.held, self.shared, self.conflicted]).cpu().numpy(),
            "conflicts": {"node": names.spell(keys, self._group), "tag": tags.cpu().numpy()},
        }


def mask_counts(masks: Tensor) -> dict[int, int]:
    """How many items have each set of splits."""
    if masks.dtype == torch.uint8:
        return {mask: count for mask, count in enumerate(masks.bincount().tolist()) if count}
    return dict(zip(*(one.tolist() for one in masks.unique(return_counts=True)), strict=True))
