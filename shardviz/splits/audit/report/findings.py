"""What is worth knowing about splits that were made elsewhere."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from shardviz.report import Finding
from shardviz.splits.audit.report.facts import CHECKS, AuditFacts
from shardviz.splits.audit.report.frames import totals_by_split
from shardviz.splits.report import findings
from shardviz.splits.report.findings import quoted, some
from shardviz.text import counted, listed, shorten


def item_name(row: Any) -> str:
    """A row's node or edge in words."""
    if "node" in row:
        return f"{findings.noun(row['type'])} {quoted(row['node'])}"
    kind = "" if row["type"] == "edge" else f"{shorten(row['type'])} "
    return f"{kind}edge {quoted(row['src'])} → {quoted(row['dst'])}"


def audit_findings(facts: AuditFacts, frames: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    totals = totals_by_split(facts, frames["totals"])
    yield from _conflicts(facts, frames)
    yield from _edge_checks(facts, frames)
    if count := facts.found("unassigned"):
        yield Finding(
            "in-no-split",
            "warning",
            f"The splits leave out {counted(count, 'node')} of the graph: "
            f"{some(frames['unassigned']['node'].tolist(), count)}. See report.unassigned.",
        )
    for check in CHECKS:
        fix = f"Fix those in report.{check} and audit again."
        yield from findings.cut_short(len(frames[check]), facts.found(check), fix)
    if empty := [quoted(split) for split, count in totals.items() if not count]:
        yield Finding("empty-split", "warning", f"Nothing is in {listed(empty)}. Check the input.")
    yield from findings.class_findings(frames["classes"], totals)
    for name, about in facts.types.items():
        yield from findings.unlabelled(name, about.labelled, about.items)
    if facts.splits and (facts.is_divided or facts.batch_size):
        rows = frames["counts"].pivot_table("rows", "rank", "split", "sum")[facts.splits]
        yield from findings.batch_findings(rows, facts.batch_size)
    yield from findings.reading_findings(facts.missing, facts.guesses)


def _first(frame: pd.DataFrame) -> dict[str, Any]:
    return frame.head(1).to_dict("records")[0]


def _where(facts: AuditFacts, row: dict[str, Any]) -> str:
    """Ranks are named only if the user placed the data on them."""
    if facts.is_divided:
        return findings.disagreement(row)
    return listed(shorten(one) for one in facts.splits if one in row["splits"])


def _conflicts(facts: AuditFacts, frames: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    item, undirected = facts.item, facts.undirected
    reverses = facts.found("reversed")
    if repeats := facts.found("conflicts") - reverses * undirected:
        rows = frames["conflicts"]
        rows = rows[~rows["reversed"]] if item == "edge" else rows
        examples = [
            f": {item_name(row)} is in {_where(facts, row)}"
            for row in rows.head(1).to_dict("records")
        ]
        yield Finding(
            "conflict",
            "error",
            f"Splits share {counted(repeats, item)}{''.join(examples)}. Drop repeats "
            "before splitting, or split by a hash of the id with split_nodes.",
        )
    if reverses:
        row = _first(frames["reversed"])
        evidence = (
            f"For {counted(reverses, 'edge')}, the reverse is in another split: {item_name(row)} "
            f"and its reverse are in {_where(facts, row)}."
        )
        fix = "Split each pair once; in RandomLinkSplit, pass is_undirected=True."
        if undirected:
            yield Finding("reverse-edge", "error", f"{evidence} {fix}")
        else:
            doubt = "If the graph is undirected, that is a leak: audit with undirected=True."
            yield Finding("maybe-undirected", "info", f"{evidence} {doubt}")


def _edge_checks(facts: AuditFacts, frames: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    if count := facts.found("exposed"):
        row = _first(frames["exposed"])
        yield Finding(
            "exposed-edge",
            "error",
            f"The model passes messages along {counted(count, 'edge')} that it is scored on, such "
            f"as {item_name(row)} in {_where(facts, row)}. Take them and their reverses out of "
            "edge_index; in RandomLinkSplit, pass is_undirected=True or rev_edge_types=.",
        )
    if count := facts.found("false_negatives"):
        yield Finding(
            "false-negative",
            "warning",
            f"The negatives hold {counted(count, 'real edge')}, such as "
            f"{item_name(_first(frames['false_negatives']))}. Sample negatives against all the "
            "graph's edges, in both directions if it is undirected.",
        )
