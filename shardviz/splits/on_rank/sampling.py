"""The few nodes that a report describes one by one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardviz.collectives import all_gather, rank_and_size, together
from shardviz.collectives.groups import Group
from shardviz.splits.arrays import distinct, order, ranges
from shardviz.splits.hashing import hashes_of, mix
from shardviz.splits.on_rank.ledger import Decision, Ledger
from shardviz.splits.on_rank.reading import Reading
from shardviz.splits.rule import HASH_END

LEAST_SAMPLE = 20_000  # (node, rank) pairs, for all types together
SAMPLE_PER_RANK = 25
NEAR_THRESHOLD = 48  # nodes
SAMPLE_SALT = 0x5A3B1E  # so that being sampled says nothing of a node's split


def sample_size(world_size: int, types: int) -> int:
    return max(LEAST_SAMPLE, SAMPLE_PER_RANK * world_size) // types


def windows(decision: Decision, nodes: int, group: Group) -> list[tuple[int, int] | None]:
    """For val and for test: a stretch of hashes that holds every rank's threshold."""
    mine = [tuple(one) for one in set(decision.thresholds.values()) if one is not None]
    thresholds = [one for part in all_gather(mine, group) for one in part]
    found: list[tuple[int, int] | None] = []
    for split in (0, 1):
        starts = [one[split] for one in thresholds if one[split] is not None]
        if not starts or decision.extent is None:
            found.append(None)
            continue
        least, greatest = decision.extent
        margin = max((max(starts) - min(starts)) // 3, (greatest - least) * 12 // nodes, 1)
        found.append((max(least, min(starts) - margin), min(greatest, max(starts) + margin)))
    return found


def sample(
    reading: Reading, node_type: str, ledger: Ledger, near: Sequence[tuple[int, int] | None]
) -> Tensor:
    """Some of this owner's nodes: an even share of all, and more whose hash is in a window."""
    size = sample_size(reading.study.partition.world_size, len(reading.held))
    if ledger.owners.rows <= size:
        return ledger.nodes
    luck = mix(ledger.nodes, SAMPLE_SALT)
    chosen = [ledger.nodes[luck < HASH_END * size // ledger.owners.rows]]
    with together(reading.group):
        hashes = hashes_of(ledger.nodes.to(reading.dtypes[node_type]), reading.study.rule)
    most = -(-NEAR_THRESHOLD // rank_and_size(reading.group)[1])
    for low, high in filter(None, near):
        inside = (hashes >= low) & (hashes <= high)
        chosen.append(ledger.nodes[inside][order(luck[inside])[:most]])
    return torch.cat([*chosen, ledger.conflicts()[:most]])


def describe(
    reading: Reading, node_type: str, decision: Decision, wanted: Tensor
) -> dict[str, Any]:
    """On every rank: its holders' claims on the nodes that any rank wants."""
    group, claims = reading.group, decision.claims
    wanted = distinct(*all_gather(wanted, group))
    starts = torch.searchsorted(claims.keys, wanted)
    rows = ranges(starts, torch.searchsorted(claims.keys, wanted, right=True) - starts)
    keys = claims.keys[rows]
    with together(group):
        hashes = hashes_of(keys.to(reading.dtypes[node_type]), reading.study.rule)
    return {
        "node": reading.names[node_type].spell(keys, group),
        "tag": claims.tags[rows].cpu().numpy(),
        "hash": hashes.long().cpu().numpy(),
    }
