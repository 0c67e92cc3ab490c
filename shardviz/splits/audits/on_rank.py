"""What each rank runs for `audit`."""

from collections.abc import Sequence
from typing import Any

import torch

from shardviz.collectives import all_gather, rank_and_size
from shardviz.collectives.groups import Group
from shardviz.splits.anchors import PLAIN_EDGE
from shardviz.splits.arrays import distinct, find
from shardviz.splits.audits.edges import EdgeLedger
from shardviz.splits.audits.reading import AuditReading, ItemType
from shardviz.splits.inputs.listing import Piece
from shardviz.splits.on_rank.agreement import require_same_options
from shardviz.splits.on_rank.ledger import Claims, Ledger
from shardviz.splits.on_rank.owners import MOST_LISTED


def inspect(pieces: Sequence[Piece], undirected: bool, *, group: Group) -> dict[str, Any]:
    """This rank's part of the report."""
    require_same_options(all_gather(f"undirected={undirected}", group))
    reading = AuditReading(pieces, group)
    types = {}
    for item_type in reading.item_types:
        summary = (
            EdgeLedger(reading, item_type, undirected).summary()
            if reading.of_edges
            else _node_summary(reading, item_type)
        )
        rows = [reading.rows[item_type, split] for split in reading.splits]
        types[_type_name(item_type)] = {**summary, "rows": rows}
    return {
        "types": types,
        "of_edges": reading.of_edges,
        "splits": reading.splits,
        "negative_splits": reading.negative_splits,
        **reading.remarks(),
    }


def _type_name(item_type: ItemType) -> str:
    """A node type as it is, and an edge type as PyG joins it."""
    return "edge" if item_type == PLAIN_EDGE else "__".join(item_type)


def _node_summary(reading: AuditReading, item_type: ItemType) -> dict[str, Any]:
    (name,), group, splits = item_type, reading.group, reading.splits
    rank, size = rank_and_size(group)
    keys, tags = [], []
    for (role, split), pile in reading.piles[item_type].items():
        if role == "items":
            keys += pile.columns()
            tags.append(torch.full_like(keys[-1], rank * len(splits) + splits.index(split)))
    ledger = Ledger(Claims.of(keys, tags, reading.device), size, len(splits), group)
    arrived = (distinct(known) for (known,) in ledger.owners.deliver(reading.graph_nodes(name)))
    unassigned = torch.cat([known[~find(ledger.nodes, known)[1]] for known in arrived])
    names = reading.names[name]
    summary = {
        **ledger.summary(names),
        "found": {"conflicts": len(ledger.conflicts()), "unassigned": len(unassigned)},
        "held": ledger.held.cpu().numpy(),
        "unassigned": {"node": names.spell(unassigned[: MOST_LISTED // size], group)},
    }
    if name in reading.labels:
        summary |= reading.labels[name].count(ledger, splits, group)
    return summary
