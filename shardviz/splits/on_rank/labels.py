"""Nodes' classes, joined to their splits at the nodes' owners."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardviz.collectives import all_gather
from shardviz.collectives.groups import Group
from shardviz.errors import InputError
from shardviz.splits.arrays import distinct_rows, find, joined
from shardviz.splits.inputs.tables import Batch
from shardviz.splits.on_rank.agreement import agreed_form
from shardviz.splits.on_rank.ledger import Ledger
from shardviz.splits.on_rank.names import Names

MOST_CLASSES = 100_000


class Labels:
    """The (node, label) pairs of one node type that this rank has read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._names = Names("label")
        self._nodes: list[Tensor] = []
        self._labels: list[Tensor] = []

    def add(self, batch: Batch) -> None:
        nodes, labels = batch.columns
        self._names.note(labels)
        self._nodes.append(nodes.keys.to(self._device).long())
        self._labels.append(labels.keys.to(self._device).long())

    def count(self, ledger: Ledger, splits: Sequence[str], group: Group) -> dict[str, Any]:
        """On every rank: its own nodes by class and split, and how many of them have a label."""
        forms = all_gather(self._names.form, group)
        self._names.publish(agreed_form(forms, "label", exact=False), group)
        pairs = distinct_rows(joined(self._nodes, self._device), joined(self._labels, self._device))
        arrived = map(torch.cat, zip(*ledger.owners.deliver(*pairs), strict=True))
        keys, labels = distinct_rows(*arrived)
        at, found = find(ledger.nodes, keys)
        classes, class_of = labels[found].unique(return_inverse=True)
        if max(all_gather(len(classes), group)) > MOST_CLASSES:
            raise InputError(
                f"labels= has over {MOST_CLASSES:,} classes, so its values look like ids. "
                "Give the node first and its class second."
            )
        own = ledger.masks[at[found]]
        counts = [
            class_of[(own >> bit) & 1 == 1].bincount(minlength=len(classes))
            for bit in range(len(splits))
        ]
        table = {
            "label": self._names.spell(classes, group),
            "counts": torch.stack(counts, dim=1).cpu().numpy(),
        }
        return {"classes": table, "labelled": len(keys[found].unique_consecutive())}
