"""The facts and frames of an `AuditReport`, from what the ranks sent."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from shardviz.splits.audit.model import AuditCheck
from shardviz.splits.audit.on_rank.checking import AuditSummary, ItemTypeSummary
from shardviz.splits.audit.report.facts import AuditFacts, ItemTypeFacts
from shardviz.splits.report import frames
from shardviz.splits.report.frames import concatenated, stacked, typed

CLAIMS = ["ranks", "splits"]
EDGE_CLAIMS = ["type", "src", "dst", *CLAIMS]
COLUMNS = {
    "totals": ["type", "split", "items"],
    "counts": ["type", "rank", "split", "items", "rows"],
    "conflicts": ["type", "node", *CLAIMS],
    "overlaps": ["type", "splits", "items"],
    "unassigned": ["type", "node"],
    "false_negatives": EDGE_CLAIMS,
    "exposed": EDGE_CLAIMS,
    "reversed": EDGE_CLAIMS,
}


def audit_facts(
    summaries: Sequence[AuditSummary], undirected: bool, batch_size: int | None, is_divided: bool
) -> AuditFacts:
    first, types = summaries[0], frames.by_type([one.types for one in summaries])
    return AuditFacts(
        undirected=undirected,
        batch_size=batch_size,
        is_divided=is_divided,
        item="edge" if first.of_edges else "node",
        splits=first.splits,
        types={name: _facts_of(parts) for name, parts in types.items()},
        missing=sum(one.missing for one in summaries),
        guesses=sorted({guess for one in summaries for guess in one.guesses}),
    )


def _facts_of(parts: Sequence[ItemTypeSummary]) -> ItemTypeFacts:
    return ItemTypeFacts(
        items=frames.mask_totals(part.masks for part in parts).total(),
        found=dict(sum((Counter(part.found) for part in parts), Counter[AuditCheck]())),
        labelled=frames.labelled([part.classes for part in parts]),
    )


def audit_frames(summaries: Sequence[AuditSummary]) -> dict[str, pd.DataFrame]:
    first, types = summaries[0], frames.by_type([one.types for one in summaries])
    splits, of_edges = first.splits, first.of_edges
    names = splits + first.negative_splits
    typed_frames = [
        {
            frame: typed(name, columns)
            for frame, columns in {**_sums(parts, splits), **_lists(parts, names)}.items()
        }
        for name, parts in types.items()
    ]
    layout = {**COLUMNS, "conflicts": [*EDGE_CLAIMS, "reversed"]} if of_edges else COLUMNS
    tables = {
        name: stacked([one[name] for one in typed_frames if name in one], columns)
        for name, columns in layout.items()
    }
    classes = {name: [part.classes for part in parts] for name, parts in types.items()}
    tables |= frames.class_frames(classes, splits)
    return tables


def _sums(parts: Sequence[ItemTypeSummary], splits: Sequence[str]) -> dict[str, dict[str, Any]]:
    masks = frames.mask_totals(part.masks for part in parts)
    ranked = sorted(masks, key=lambda mask: (-masks[mask], mask))
    shared = [mask for mask in ranked if mask.bit_count() > 1]
    return {
        "totals": {"split": splits, "items": frames.split_totals(masks, len(splits))},
        "counts": {
            "rank": np.arange(len(parts)).repeat(len(splits)),
            "split": list(splits) * len(parts),
            "items": np.sum([part.held for part in parts], axis=0).ravel(),
            "rows": np.array([part.rows for part in parts], np.int64).ravel(),
        },
        "overlaps": {
            "splits": pd.Series([frames.mask_names(one, splits) for one in shared], dtype=object),
            "items": np.array([masks[mask] for mask in shared], np.int64),
        },
    }


def _lists(parts: Sequence[ItemTypeSummary], names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The offenders of each check."""
    if nodes := [part.nodes for part in parts if part.nodes]:
        conflicts = concatenated(one.conflicts for one in nodes)
        return {
            "conflicts": frames.claims_by_item({"node": conflicts.nodes}, conflicts.tags, names),
            "unassigned": {"node": np.concatenate([one.unassigned for one in nodes])},
        }
    lists: dict[str, dict[str, Any]] = {}
    for check in parts[0].edges:
        edges = concatenated(part.edges[check] for part in parts)
        ids = {"src": edges.src, "dst": edges.dst, "reversed": edges.is_reversed}
        lists[check] = frames.claims_by_item(ids, edges.tags, names)
    return lists


def totals_by_split(facts: AuditFacts, totals: pd.DataFrame) -> dict[str, int]:
    """The items of all types in each split, from the frame `totals`."""
    sums = totals.groupby("split")["items"].sum()
    return {split: int(sums[split]) for split in facts.splits}
