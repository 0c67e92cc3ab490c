"""The facts and frames of an `AuditReport`, from what the ranks sent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shardviz.splits import frames
from shardviz.splits.frames import Summary, columns_of, stacked, typed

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


def tally(results: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    first, by_type = results[0], frames.by_type(results)
    splits, of_edges = first["splits"], first["of_edges"]
    names = splits + first["negative_splits"]
    typed_frames = [
        {
            frame: typed(name, columns)
            for frame, columns in {**_sums(parts, splits), **_lists(parts, names, of_edges)}.items()
        }
        for name, parts in by_type.items()
    ]
    layout = {**COLUMNS, "conflicts": [*EDGE_CLAIMS, "reversed"]} if of_edges else COLUMNS
    tables = {
        name: stacked([one[name] for one in typed_frames if name in one], columns)
        for name, columns in layout.items()
    }
    tables["classes"] = frames.class_frame(by_type, splits)
    facts = {
        "item": "edge" if of_edges else "node",
        "splits": splits,
        "types": {name: _facts_of(parts) for name, parts in by_type.items()},
        **frames.reading_facts(results),
    }
    return facts, tables


def _facts_of(parts: Sequence[Summary]) -> dict[str, Any]:
    return {
        "items": frames.mask_totals(parts).total(),
        "found": dict(sum((Counter(part["found"]) for part in parts), Counter())),
        "labelled": frames.labelled(parts),
    }


def _sums(parts: Sequence[Summary], splits: Sequence[str]) -> dict[str, dict[str, Any]]:
    masks = frames.mask_totals(parts)
    ranked = sorted(masks, key=lambda mask: (-masks[mask], mask))
    shared = [mask for mask in ranked if mask.bit_count() > 1]
    return {
        "totals": {"split": splits, "items": frames.split_totals(masks, len(splits))},
        "counts": {
            "rank": np.arange(len(parts)).repeat(len(splits)),
            "split": list(splits) * len(parts),
            "items": np.sum([part["held"] for part in parts], axis=0).ravel(),
            "rows": np.array([part["rows"] for part in parts], np.int64).ravel(),
        },
        "overlaps": {
            "splits": pd.Series([frames.mask_names(one, splits) for one in shared], dtype=object),
            "items": np.array([masks[mask] for mask in shared], np.int64),
        },
    }


def _lists(parts: Sequence[Summary], names: Sequence[str], of_edges: bool) -> dict[str, Any]:
    def claims(name: str) -> dict[str, Any]:
        columns = columns_of(part[name] for part in parts)
        tags = columns.pop("tag")
        return frames.claims_by_item(columns, tags, names)

    if of_edges:
        return {name: claims(name) for name in parts[0]["found"]}
    return {
        "conflicts": claims("conflicts"),
        "unassigned": columns_of(part["unassigned"] for part in parts),
    }
