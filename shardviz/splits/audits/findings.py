"""What is worth knowing about splits that were made elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardviz.report import Finding
from shardviz.splits import findings
from shardviz.splits.findings import quoted, some
from shardviz.text import counted, listed, shorten

if TYPE_CHECKING:
    from shardviz.splits.audits.report import AuditReport


def item_name(row: Any) -> str:
    """A row's node or edge in words."""
    if "node" in row:
        return f"{findings.noun(row['type'])} {quoted(row['node'])}"
    kind = "" if row["type"] == "edge" else f"{shorten(row['type'])} "
    return f"{kind}edge {quoted(row['src'])} → {quoted(row['dst'])}"


def audit_findings(report: AuditReport) -> Iterator[Finding]:
    facts = report._facts
    yield from _conflicts(report)
    yield from _edge_checks(report)
    if count := report._found("unassigned"):
        yield Finding(
            "in-no-split",
            "warning",
            f"The splits leave out {counted(count, 'node')} of the graph: "
            f"{some(report.unassigned['node'].tolist(), count)}. See report.unassigned.",
        )
    for check in ("conflicts", "exposed", "false_negatives", "unassigned"):
        cure = f"Mend those in report.{check} and audit again."
        yield from findings.cut_short(len(report.frames[check]), report._found(check), cure)
    if empty := [quoted(split) for split, count in report.totals.items() if not count]:
        yield Finding("empty-split", "warning", f"Nothing is in {listed(empty)}. Check the input.")
    yield from findings.class_findings(report.classes, report.totals)
    for name, about in facts["types"].items():
        yield from findings.unlabelled(name, about["labelled"], about["items"])
    if facts["splits"] and (facts["is_divided"] or facts["batch_size"]):
        rows = report.counts.pivot_table("rows", "rank", "split", "sum")[facts["splits"]]
        yield from findings.batch_findings(rows, facts["batch_size"])
    yield from findings.reading_findings(facts)


def _first(report: AuditReport, frame: str) -> dict[str, Any]:
    return report.frames[frame].head(1).to_dict("records")[0]


def _where(report: AuditReport, row: dict[str, Any]) -> str:
    """Ranks are named only if the user placed the data on them."""
    if report._facts["is_divided"]:
        return findings.disagreement(row)
    return listed(shorten(one) for one in report._facts["splits"] if one in row["splits"])


def _conflicts(report: AuditReport) -> Iterator[Finding]:
    item, undirected = report._facts["item"], report._facts["undirected"]
    reverses = report._found("reversed")
    if repeats := report.conflict_count - reverses * undirected:
        rows = report.conflicts
        rows = rows[~rows["reversed"]] if item == "edge" else rows
        examples = [
            f": {item_name(row)} is in {_where(report, row)}"
            for row in rows.head(1).to_dict("records")
        ]
        yield Finding(
            "conflict",
            "error",
            f"Splits share {counted(repeats, item)}{''.join(examples)}. Drop repeats "
            "before splitting, or split by a hash of the id with split_nodes.",
        )
    if reverses:
        row = _first(report, "reversed")
        evidence = (
            f"For {counted(reverses, 'edge')}, the reverse is in another split: {item_name(row)} "
            f"and its reverse are in {_where(report, row)}."
        )
        cure = "Split each pair once; in RandomLinkSplit, pass is_undirected=True."
        if undirected:
            yield Finding("reverse-edge", "error", f"{evidence} {cure}")
        else:
            doubt = "If the graph is undirected, that is a leak: audit with undirected=True."
            yield Finding("maybe-undirected", "info", f"{evidence} {doubt}")


def _edge_checks(report: AuditReport) -> Iterator[Finding]:
    if count := report._found("exposed"):
        row = _first(report, "exposed")
        yield Finding(
            "exposed-edge",
            "error",
            f"The model passes messages along {counted(count, 'edge')} that it is scored on, such "
            f"as {item_name(row)} in {_where(report, row)}. Take them and their reverses out of "
            "edge_index; in RandomLinkSplit, pass is_undirected=True or rev_edge_types=.",
        )
    if count := report._found("false_negatives"):
        yield Finding(
            "false-negative",
            "warning",
            f"The negatives hold {counted(count, 'real edge')}, such as "
            f"{item_name(_first(report, 'false_negatives'))}. Sample negatives against all the "
            "graph's edges, in both directions if it is undirected.",
        )
