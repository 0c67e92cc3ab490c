"""Where single nodes are, and in which split."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from shardviz.errors import InputError
from shardviz.runtime import team_for
from shardviz.splits.hashing import hashes_of
from shardviz.splits.ids import Ids
from shardviz.splits.inputs.listing import lifted
from shardviz.splits.preparation import listed_ids
from shardviz.splits.rule import SPLITS, Rule

if TYPE_CHECKING:
    from shardviz.splits.report import SplitReport

CONFLICT = "conflict"


def can_ask_ranks(report: SplitReport) -> bool:
    """Whether this process alone can have the data read again. In a job, all would have to."""
    if report._invocation is None:
        return False
    given = report._invocation.arguments
    return not team_for(given["ranks"], lifted(given["edges"]), lifted(given["nodes"])).in_job


def members_of(report: SplitReport, node_type: str) -> pd.DataFrame:
    """One type's `members`, with its ids in their own dtype, whatever the other types' are."""
    rows = report.members[report.members["type"] == node_type]
    form = report._facts["types"][node_type]["form"]
    return rows if form == "string" else rows.astype({"node": form.replace("32", "64")})


def checked_ids(report: SplitReport, values: Any, node_type: str) -> Ids:
    ids, form = listed_ids(values, "ids"), report._facts["types"][node_type]["form"]
    if len(ids) and ids.is_text != (form == "string"):
        raise InputError(
            f"The {node_type} ids are {form}, so none is {ids.spelled().tolist()[0]!r}. "
            "Pass ids of that kind."
        )
    return ids if ids.is_text else Ids(ids.keys.long(), form == "uint64" or ids.unsigned)


def locate(report: SplitReport, values: Any, node_type: str, ask: bool = True) -> pd.DataFrame:
    """`SplitReport.locate`. Ranks are left alone unless `ask`."""
    ids, about = checked_ids(report, values, node_type), report._facts["types"][node_type]
    nodes = ids.spelled().tolist()
    claims, is_certain = _claims(report, node_type, nodes), about["all_members"]
    if not is_certain and claims.keys() != set(nodes) and ask and can_ask_ranks(report):
        asked = report.rerun(focus={node_type: nodes})
        claims, is_certain = _claims(asked, node_type, nodes), True
    rows: list[tuple[Any, ...]] = []
    for node, (split, hashed) in zip(nodes, _by_rule(report, ids, node_type), strict=True):
        if node in claims:
            ranks, splits, hashes = map(list, zip(*claims[node], strict=True))
            rows.append(
                (splits[0] if len(set(splits)) == 1 else CONFLICT, ranks, splits, hashes[0])
            )
        else:
            rows.append((split, [] if is_certain else None, [] if is_certain else None, hashed))
    found = pd.DataFrame(rows, columns=["split", "ranks", "splits", "hash"], dtype=object)
    found.insert(0, "node", ids.spelled())
    return found.astype({"hash": "Int64"})


def _claims(report: SplitReport, node_type: str, nodes: list[Any]) -> dict[Any, list[Any]]:
    rows = members_of(report, node_type)
    rows = rows[rows["node"].isin(nodes)]
    claims: dict[Any, list[Any]] = {}
    columns = (rows[name].tolist() for name in ("node", "rank", "split", "hash"))
    for node, *claim in zip(*columns, strict=True):
        claims.setdefault(node, []).append(claim)
    return claims


def _by_rule(report: SplitReport, ids: Ids, node_type: str) -> list[tuple[Any, Any]]:
    """The split and hash that the rule gives each id; None where the report cannot tell."""
    facts, about = report._facts, report._facts["types"][node_type]
    if facts["own_hash"] and report._invocation is None:
        return [(None, None)] * len(ids)
    own_hash = report._invocation.arguments["hash"] if report._invocation else None
    rule = Rule(facts["method"], facts["val"], facts["test"], own_hash, facts["seed"])
    is_narrow = about["form"] == "int32" and rule.method != "stable"
    keys = ids.keys.to(torch.int32 if is_narrow else torch.int64)
    hashes, extent = hashes_of(keys, rule), about["extent"]
    splits: list[Any] = [None] * len(ids)
    if rule.method == "gigl" and extent:
        splits = [SPLITS[label] for label in rule.float_labels(hashes, *extent).tolist()]
    elif rule.method == "stable":
        splits = [SPLITS[label] for label in rule.stable_thresholds().label(hashes).tolist()]
    answers = zip(splits, hashes.tolist(), (keys == ids.keys).tolist(), strict=True)
    return [(split, hashed) if fits else (None, None) for split, hashed, fits in answers]
