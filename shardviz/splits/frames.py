"""Ranks' summaries as DataFrames: what an analysis and an audit have in common."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

Summary = Mapping[str, Any]  # what one rank says of one type


def columns_of(parts: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Every rank's columns, end to end."""
    tables = list(parts)
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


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


def mask_totals(parts: Iterable[Summary]) -> Counter[int]:
    return sum((Counter(part["masks"]) for part in parts), Counter())


def split_totals(masks: Mapping[int, int], splits: int) -> list[int]:
    return [sum(n for mask, n in masks.items() if mask >> bit & 1) for bit in range(splits)]


def mask_names(mask: int, splits: Sequence[str]) -> list[str]:
    return [name for bit, name in enumerate(splits) if mask >> bit & 1]


def labelled(parts: Sequence[Summary]) -> int | None:
    """How many nodes have a label, if there are labels."""
    return sum(part["labelled"] for part in parts) if "labelled" in parts[0] else None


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


def class_frame(by_type: Mapping[str, Sequence[Summary]], splits: Sequence[str]) -> pd.DataFrame:
    """[type, label, split, nodes], with a row for every class in every split."""
    frames = []
    for name, parts in by_type.items():
        if "classes" in parts[0]:
            table = columns_of(part["classes"] for part in parts)
            sums = pd.DataFrame(table["counts"]).groupby(table["label"]).sum()
            columns = {
                "label": sums.index.repeat(len(splits)),
                "split": list(splits) * len(sums),
                "nodes": sums.to_numpy().ravel(),
            }
            frames.append(typed(name, columns))
    return stacked(frames, ["type", "label", "split", "nodes"])


def by_type(results: Sequence[Mapping[str, Any]]) -> dict[str, list[Summary]]:
    return {name: [result["types"][name] for result in results] for name in results[0]["types"]}


def reading_facts(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "missing": sum(result["missing"] for result in results),
        "guesses": sorted({guess for result in results for guess in result["guesses"]}),
    }
