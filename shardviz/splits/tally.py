"""The facts and frames of a `SplitReport`, from what the ranks sent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shardviz.splits import frames
from shardviz.splits.frames import Summary, columns_of, stacked, typed
from shardviz.splits.on_rank.reading import Study
from shardviz.splits.rule import SPLITS

COLUMNS = {
    "totals": ["type", "split", "nodes", "fraction", "wanted"],
    "counts": ["type", "rank", *SPLITS, "shared", "conflicts"],
    "conflicts": ["type", "node", "ranks", "splits"],
    "thresholds": ["type", "rank", "val_hash", "test_hash"],
    "members": ["type", "node", "rank", "split", "hash"],
}


def tally(
    results: Sequence[Mapping[str, Any]], study: Study, batch_size: int | None
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    rule, by_type = study.rule, frames.by_type(results)
    typed_frames = [_frames_of(name, parts, study) for name, parts in by_type.items()]
    tables = {
        name: stacked([one[name] for one in typed_frames], columns)
        for name, columns in COLUMNS.items()
    }
    tables["classes"] = frames.class_frame(by_type, SPLITS)
    tables["edges"] = _edge_frame(results[0]["edges"])
    known = results[0]["known_nodes"]
    facts = {
        "method": rule.method,
        "val": rule.val,
        "test": rule.test,
        "seed": rule.seed,
        "own_hash": rule.hash is not None,
        "deal": study.partition.deal,
        "batch_size": batch_size and int(batch_size),
        "types": {name: _facts_of(parts, known.get(name)) for name, parts in by_type.items()},
        "seeds": [list(seed) for seed in results[0]["seeds"]],
        "kept_edges": sum(result["kept_edges"] for result in results),
        "has_all_edges": all(result["has_all_edges"] for result in results),
        **frames.reading_facts(results),
    }
    return facts, tables


def _facts_of(parts: Sequence[Summary], known: int | None) -> dict[str, Any]:
    masks, first = frames.mask_totals(parts), parts[0]
    claims = sum(int(part["by_rank"][:, : len(SPLITS)].sum()) for part in parts)
    return {
        "form": first["form"],
        "nodes": masks.total(),
        "known_nodes": known,
        "shared": sum(part["shared_nodes"] for part in parts),
        "conflicts": sum(count for mask, count in masks.items() if mask.bit_count() > 1),
        "extent": first["extent"] and list(first["extent"]),
        "windows": [window and list(window) for window in first["windows"]],
        "all_members": claims == sum(len(part["members"]["tag"]) for part in parts),
        "moved_as_int64": sum(part["moved_as_int64"] for part in parts),
        "labelled": frames.labelled(parts),
    }


def _frames_of(name: str, parts: Sequence[Summary], study: Study) -> dict[str, pd.DataFrame]:
    masks = frames.mask_totals(parts)
    totals = np.array(frames.split_totals(masks, len(SPLITS)))
    by_rank = np.sum([part["by_rank"] for part in parts], axis=0)
    conflicts = columns_of(part["conflicts"] for part in parts)
    columns = {
        "totals": {
            "split": SPLITS,
            "nodes": totals,
            "fraction": totals / max(1, masks.total()),
            "wanted": study.rule.fractions,
        },
        "counts": dict(
            zip(COLUMNS["counts"][1:], [np.arange(len(by_rank)), *by_rank.T], strict=True)
        ),
        "conflicts": frames.claims_by_item({"node": conflicts["node"]}, conflicts["tag"], SPLITS),
        "thresholds": _thresholds(parts),
        "members": _members(parts),
    }
    return {frame: typed(name, content) for frame, content in columns.items()}


def _thresholds(parts: Sequence[Summary]) -> dict[str, Any]:
    pairs = {rank: pair for part in parts for rank, pair in part["thresholds"].items()}
    ranks = sorted(pairs)
    val, test = (pd.array([pairs[rank][split] for rank in ranks], "Int64") for split in (0, 1))
    return {"rank": np.array(ranks, np.int64), "val_hash": val, "test_hash": test}


def _members(parts: Sequence[Summary]) -> pd.DataFrame:
    found = columns_of(part["members"] for part in parts)
    ranks, splits = np.divmod(found["tag"].astype(np.int64), len(SPLITS))
    split = pd.Categorical.from_codes(splits, SPLITS).astype(str)
    frame = pd.DataFrame(
        {"node": found["node"], "rank": ranks, "split": split, "hash": found["hash"]}
    )
    return frame.sort_values(["node", "rank"], ignore_index=True)


def _edge_frame(rows: Sequence[Sequence[Any]]) -> pd.DataFrame:
    """The drawn edges. Their ends are text, since the types' ids may be of any dtype."""
    written = [[str(cell) for cell in row] for row in rows]
    return pd.DataFrame(written, columns=["src_type", "src", "dst_type", "dst"], dtype=str)
