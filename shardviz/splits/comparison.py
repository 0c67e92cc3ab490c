"""Who changes split between two analyses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from shardviz.errors import InputError
from shardviz.report import Comparison, Finding
from shardviz.splits import frames, on_rank
from shardviz.splits.arrays import order
from shardviz.splits.findings import cut_short
from shardviz.splits.ids import Ids
from shardviz.splits.lookup import members_of
from shardviz.splits.on_rank.membership import MASKS, difference
from shardviz.splits.rule import SPLITS
from shardviz.text import counted

if TYPE_CHECKING:
    from shardviz.splits.report import SplitReport

MASK_NAMES = np.array(
    ["+".join(frames.mask_names(mask, SPLITS)) or "absent" for mask in range(MASKS)]
)

# By node type: nodes by mask before and after, and the changed (nodes, masks before, masks after).
Differences = Mapping[str, tuple[np.ndarray, tuple[np.ndarray, ...]]]


def compare_splits(before: SplitReport, after: SplitReport) -> Comparison:
    _require_like_ids(before, after)
    is_exact = before._has_all_members and after._has_all_members
    found = None if is_exact else _on_ranks(before, after)
    is_exact = is_exact or found is not None
    found = _in_samples(before, after) if found is None else found
    moves = sum((one[0] for one in found.values()), np.zeros((MASKS, MASKS), np.int64))
    if not is_exact:  # a node that one sample lacks need not be absent
        moves[0, :] = moves[:, 0] = 0
    changes = [
        frames.typed(name, {"node": nodes, "before": MASK_NAMES[was], "after": MASK_NAMES[now]})
        for name, (_, (nodes, was, now)) in found.items()
    ]
    was, now = moves.nonzero()
    totals = {"before": before.totals.values(), "after": after.totals.values()}
    tables = {
        "totals": pd.DataFrame({"split": SPLITS, **totals}),
        "moves": pd.DataFrame(
            {"before": MASK_NAMES[was], "after": MASK_NAMES[now], "nodes": moves[was, now]}
        ),
        "changes": frames.stacked(changes, ["type", "node", "before", "after"]),
    }
    findings = _findings(moves, len(tables["changes"]), is_exact, before, after)
    headline = _headline(moves, is_exact)
    return Comparison(
        headline, tables, after.origin, findings=findings, title="Nodes in each split"
    )


def _require_like_ids(before: SplitReport, after: SplitReport) -> None:
    for name, first in before._facts["types"].items():
        second = after._facts["types"].get(name, first)
        forms = first["form"], second["form"]
        if forms.count("string") == 1 and first["nodes"] and second["nodes"]:
            raise InputError(
                f"The {name} ids are {forms[0]} in one report and {forms[1]} in the other, so no "
                "node is in both. Convert one side's ids."
            )


def _on_ranks(before: SplitReport, after: SplitReport) -> Differences | None:
    """Split both again and join every node, on the first's ranks, if both have their data."""
    if before._invocation is None or after._invocation is None:
        return None
    first, second = before._job("be compared"), after._job("be compared")
    team = first.team
    if team.in_job or second.team.in_job:
        if before._invocation.arguments["ranks"] is not after._invocation.arguments["ranks"]:
            return None
        others = second.shares
    else:
        others = [[] for _ in range(team.size)]
        for index, share in enumerate(second.shares):
            others[index * team.size // second.team.size] += share
    shares = list(zip(first.shares, others, strict=True))
    results = team.run(on_rank.compare, shares, (first.study, second.study), label="Comparing")
    found = {}
    for name in results[0]:
        moves, columns = zip(*(result[name] for result in results), strict=True)
        found[name] = np.sum(moves, axis=0), tuple(map(np.concatenate, zip(*columns, strict=True)))
    return found


def _in_samples(before: SplitReport, after: SplitReport) -> Differences:
    found = {}
    for name in dict.fromkeys([*before._facts["types"], *after._facts["types"]]):
        (ids, *first), (_, *second) = _sampled(before, name), _sampled(after, name)
        moves, (keys, was, now) = difference(first, second)
        nodes = ids[torch.searchsorted(first[0], keys).numpy()]
        found[name] = moves.numpy(), (nodes, was.numpy(), now.numpy())
    return found


def _sampled(report: SplitReport, name: str) -> tuple[np.ndarray, Any, Any]:
    """A type's sampled nodes in the order of their keys: ids, keys and masks."""
    if name not in report._facts["types"] or not (report.members["type"] == name).any():
        return np.empty(0, np.int64), torch.empty(0).long(), torch.empty(0).byte()
    rows = members_of(report, name).drop_duplicates(["node", "split"])
    bits = rows["split"].map({split: 1 << bit for bit, split in enumerate(SPLITS)})
    masks = bits.astype(np.uint8).groupby(rows["node"]).sum()
    ids = Ids.of(masks.index.to_numpy(), "ids")
    ascending = order(ids.keys)
    mask_tensor = torch.tensor(masks.to_numpy(np.uint8))
    return ids.spelled()[ascending.numpy()], ids.keys[ascending].long(), mask_tensor[ascending]


def _changed(moves: np.ndarray) -> int:
    return int(moves[1:, 1:].sum() - moves.trace())


def _headline(moves: np.ndarray, is_exact: bool) -> str:
    common, changed = int(moves[1:, 1:].sum()), _changed(moves)
    nodes = counted(common, "node" if is_exact else "sampled node")
    text = f"None of the {nodes} in both reports changes split"
    if changed:
        verb = "changes" if changed == 1 else "change"
        share = f"{100 * changed / common:.3g}%"
        text = f"{changed:,} of the {nodes} in both reports ({share}) {verb} split"
    extras = [(int(moves[0].sum()), "new"), (int(moves[:, 0].sum()), "gone")]
    return "; ".join([text, *(f"{count:,} {word}" for count, word in extras if count)])


def _findings(
    moves: np.ndarray, shown: int, is_exact: bool, before: SplitReport, after: SplitReport
) -> Iterator[Finding]:
    masks = np.arange(MASKS)
    exposed = int((moves - np.diag(moves.diagonal()))[np.ix_(masks & 1 == 1, masks > 1)].sum())
    if exposed:
        yield Finding(
            "trained-on",
            "warning",
            f"Val or test now holds {counted(exposed, 'node')} from train. Do not score a model "
            "that was trained on the first split with the second.",
        )
    if not is_exact:
        yield Finding(
            "sampled",
            "warning",
            f"Without the original data of both, only sampled nodes of the {before.node_count:,} "
            f"and {after.node_count:,} were compared. The totals are exact. Analyse both again to "
            "list every change.",
        )
    yield from cut_short(shown, _changed(moves), "Join the two reports' membership() for all.")
