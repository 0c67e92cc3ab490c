"""A report's facts and frames, from the ranks' summaries. An audit uses the public helpers too."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from shardviz.splits.model.rule import SPLITS
from shardviz.splits.on_rank.held_nodes import SplitOptions
from shardviz.splits.on_rank.summaries import ClassCounts, NodeTypeSummary, SplitSummary
from shardviz.splits.report.facts import NodeTypeFacts, SplitFacts

COLUMNS = {
    "totals": ["type", "split", "nodes", "fraction", "wanted"],
    "counts": ["type", "rank", *SPLITS, "shared", "conflicts"],
    "conflicts": ["type", "node", "ranks", "splits"],
    "thresholds": ["type", "rank", "val_hash", "test_hash"],
    "members": ["type", "node", "rank", "split", "hash"],
    "occurrences": ["type", "node", "count"],
    "dropped_by_gigl": ["type", "node"],
    "owned": ["type", "rank", *SPLITS],
}

Columns = TypeVar("Columns")
Summary = TypeVar("Summary")


def split_facts(
    summaries: Sequence[SplitSummary], options: SplitOptions, batch_size: int | None
) -> SplitFacts:
    rule, first = options.rule, summaries[0]
    return SplitFacts(
        method=rule.method,
        val=rule.val,
        test=rule.test,
        seed=rule.seed,
        own_hash=rule.hash is not None,
        deal=options.partition.deal,
        batch_size=batch_size and int(batch_size),
        types={
            name: _facts_of(parts, first.known_nodes.get(name))
            for name, parts in by_type([one.types for one in summaries]).items()
        },
        seeds=first.seeds,
        kept_edges=sum(one.kept_edges for one in summaries),
        has_all_edges=all(one.has_all_edges for one in summaries),
        missing=sum(one.missing for one in summaries),
        guesses=sorted({guess for one in summaries for guess in one.guesses}),
        ignores_dtype=first.splits_anchors and options.dtype == "int32",
    )


def _facts_of(parts: Sequence[NodeTypeSummary], known: int | None) -> NodeTypeFacts:
    masks, first = mask_totals(part.masks for part in parts), parts[0]
    claims = sum(int(part.by_rank[:, : len(SPLITS)].sum()) for part in parts)
    return NodeTypeFacts(
        form=first.form,
        nodes=masks.total(),
        known_nodes=known,
        shared=sum(part.shared_nodes for part in parts),
        conflicts=sum(count for mask, count in masks.items() if mask.bit_count() > 1),
        extent=first.extent,
        windows=first.windows,
        all_members=claims == sum(len(part.members.tags) for part in parts),
        moved_as_int64=sum(part.moved_as_int64 for part in parts),
        labelled=labelled([part.classes for part in parts]),
        dropped_by_gigl=sum(part.dropped_count for part in parts),
    )


def split_frames(
    summaries: Sequence[SplitSummary], options: SplitOptions
) -> dict[str, pd.DataFrame]:
    types = by_type([one.types for one in summaries])
    typed_frames = [_frames_of(name, parts, options) for name, parts in types.items()]
    tables = {
        name: stacked([one[name] for one in typed_frames], columns)
        for name, columns in COLUMNS.items()
    }
    classes = {name: [part.classes for part in parts] for name, parts in types.items()}
    tables |= class_frames(classes, SPLITS)
    tables["edges"] = _edge_frame(summaries[0].edges)
    return tables


def _frames_of(
    name: str, parts: Sequence[NodeTypeSummary], options: SplitOptions
) -> dict[str, pd.DataFrame]:
    masks = mask_totals(part.masks for part in parts)
    totals = np.array(split_totals(masks, len(SPLITS)))
    by_rank = np.sum([part.by_rank for part in parts], axis=0)
    conflicts = concatenated(part.conflicts for part in parts)
    members, seeding = _members(parts), [one.seeding for one in parts if one.seeding is not None]
    owned = np.sum(seeding, axis=0) if seeding else np.empty((0, len(SPLITS)), np.int64)
    columns = {
        "totals": {
            "split": SPLITS,
            "nodes": totals,
            "fraction": totals / max(1, masks.total()),
            "wanted": options.rule.fractions,
        },
        "counts": dict(
            zip(COLUMNS["counts"][1:], [np.arange(len(by_rank)), *by_rank.T], strict=True)
        ),
        "conflicts": claims_by_item({"node": conflicts.nodes}, conflicts.tags, SPLITS),
        "thresholds": _thresholds(parts),
        "members": members,
        "occurrences": members.drop_duplicates("node"),
        "dropped_by_gigl": {"node": np.concatenate([part.dropped for part in parts])},
        "owned": {"rank": np.arange(len(owned)), **dict(zip(SPLITS, owned.T, strict=True))},
    }
    return {frame: typed(name, content) for frame, content in columns.items()}


def _thresholds(parts: Sequence[NodeTypeSummary]) -> dict[str, Any]:
    pairs = {rank: pair for part in parts for rank, pair in part.thresholds.items()}
    ranks = sorted(pairs)
    val, test = (pd.array([pairs[rank][split] for rank in ranks], "Int64") for split in (0, 1))
    return {"rank": np.array(ranks, np.int64), "val_hash": val, "test_hash": test}


def _members(parts: Sequence[NodeTypeSummary]) -> pd.DataFrame:
    found = concatenated(part.members for part in parts)
    ranks, splits = np.divmod(found.tags.astype(np.int64), len(SPLITS))
    split = pd.Categorical.from_codes(splits, SPLITS).astype(str)
    frame = pd.DataFrame({"node": found.nodes, "rank": ranks, "split": split, "hash": found.hashes})
    return frame.assign(count=found.occurrences).sort_values(["node", "rank"], ignore_index=True)


def _edge_frame(rows: Sequence[Sequence[Any]]) -> pd.DataFrame:
    """The drawn edges. Their ends are text, since the types' ids may be of any dtype."""
    written = [[str(cell) for cell in row] for row in rows]
    return pd.DataFrame(written, columns=["src_type", "src", "dst_type", "dst"], dtype=str)


def concatenated(parts: Iterable[Columns]) -> Columns:
    """Every rank's dataclass of columns, end to end."""
    tables = list(parts)
    columns = zip(*(vars(table).values() for table in tables), strict=True)
    return type(tables[0])(*map(np.concatenate, columns))


def stacked(frames: Sequence[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    """Frames end to end. Ids of unlike dtypes become text, since pandas would make them floats."""
    filled = [frame for frame in frames if len(frame)] or frames[:1]
    if not filled:
        return pd.DataFrame({name: pd.Series(dtype=object) for name in columns})
    for name in columns:
        if len({str(frame[name].dtype) for frame in filled}) > 1:
            filled = [frame.astype({name: str}) for frame in filled]
    return pd.concat(filled, ignore_index=True)[list(columns)]


def typed(name: str, columns: Mapping[str, Any]) -> pd.DataFrame:
    frame = pd.DataFrame(columns)
    frame.insert(0, "type", pd.Series(name, frame.index, dtype=str))
    return frame


def mask_totals(parts: Iterable[Mapping[int, int]]) -> Counter[int]:
    return sum(map(Counter, parts), Counter())


def split_totals(masks: Mapping[int, int], splits: int) -> list[int]:
    return [sum(n for mask, n in masks.items() if mask >> bit & 1) for bit in range(splits)]


def mask_names(mask: int, splits: Sequence[str]) -> list[str]:
    return [name for bit, name in enumerate(splits) if mask >> bit & 1]


def labelled(parts: Sequence[ClassCounts | None]) -> int | None:
    """How many nodes have a label, if there are labels."""
    return sum(part.labelled for part in parts if part) if parts[0] else None


def claims_by_item(
    ids: Mapping[str, np.ndarray], tags: np.ndarray, splits: Sequence[str]
) -> dict[str, Any]:
    """One row an item, from rows of its claims side by side: `ranks[i]` puts it in `splits[i]`."""
    is_start = np.arange(len(tags)) == 0
    for column in ids.values():
        is_start[1:] |= column[1:] != column[:-1]
    ranks, chosen = np.divmod(tags[np.lexsort((tags, is_start.cumsum()))], len(splits))
    starts = np.flatnonzero(is_start)
    bounds = list(pairwise([*starts.tolist(), len(tags)]))

    def lists(values: list[Any]) -> pd.Series:
        return pd.Series([values[start:stop] for start, stop in bounds], dtype=object)

    return {
        **{name: column[starts] for name, column in ids.items()},
        "ranks": lists(ranks.tolist()),
        "splits": lists([splits[one] for one in chosen.tolist()]),
    }


def class_frames(
    classes: Mapping[str, Sequence[ClassCounts | None]], splits: Sequence[str]
) -> dict[str, pd.DataFrame]:
    """A row for every class in every split, and one for each class with its distinct nodes."""
    frames, totals = [], []
    for name, parts in classes.items():
        if found := [part for part in parts if part]:
            labels = np.concatenate([part.labels for part in found])
            counts = np.concatenate([part.counts for part in found])
            sums = pd.DataFrame(counts).groupby(labels).sum()
            columns = {
                "label": sums.index.repeat(len(splits)),
                "split": list(splits) * len(sums),
                "nodes": sums.to_numpy().ravel(),
            }
            frames.append(typed(name, columns))
            sizes = pd.Series(np.concatenate([part.totals for part in found])).groupby(labels).sum()
            totals.append(typed(name, {"label": sizes.index, "nodes": sizes.to_numpy()}))
    return {
        "classes": stacked(frames, ["type", "label", "split", "nodes"]),
        "class_totals": stacked(totals, ["type", "label", "nodes"]),
    }


def by_type(by_rank: Sequence[Mapping[str, Summary]]) -> dict[str, list[Summary]]:
    return {name: [types[name] for types in by_rank] for name in by_rank[0]}


def totals_by_split(totals: pd.DataFrame) -> dict[str, int]:
    """The nodes of all types in each split, from the frame `totals`."""
    return {split: int(totals["nodes"][totals["split"] == split].sum()) for split in SPLITS}
