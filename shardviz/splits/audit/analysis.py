"""`audit`: check the input, distribute it, and collect the ranks' summaries."""

from typing import Any

from shardviz.checks import flag, whole
from shardviz.report import Invocation
from shardviz.runtime import PerRank, Ranks, team_for
from shardviz.splits.analysis import distribute_all, label_reads, lifted
from shardviz.splits.audit import on_rank
from shardviz.splits.audit.model import AuditReader
from shardviz.splits.audit.report import AuditReport
from shardviz.splits.audit.report.frames import audit_facts, audit_frames


def audit(
    splits: Any,
    *,
    undirected: bool = False,
    nodes: Any = None,
    edges: Any = None,
    negatives: Any = None,
    labels: Any = None,
    batch_size: int | None = None,
    src: str | None = None,
    dst: str | None = None,
    column: str | None = None,
    ranks: Ranks = None,
) -> AuditReport:
    """Find the nodes or edges that leak between splits, whatever made them.

    >>> report = sv.splits.audit({"train": [(1, 2), (2, 3)], "test": [(3, 2)]}, undirected=True)
    >>> report.conflicts[["src", "dst", "splits", "reversed"]]
       src  dst         splits  reversed
    0    2    3  [train, test]      True

    Args:
        splits: a dict from each split's name to its ids, mask, edges or file, or to a dict of these
            by type; a table with a "split" column; a PyG graph with masks; or (train, val, test),
            as `split_nodes` and PyG's `RandomLinkSplit` give them. Wrap it, or each split, in
            `PerRank` to say what each rank has.
        undirected: whether an edge and its reverse are one edge.
        nodes: all the graph's nodes, or their number, to find those in no split.
        edges: all the graph's edges, to check negatives against. Their ends count as `nodes`.
        negatives: negative edges, or a dict of them by split.
        labels, batch_size, src, dst, column, ranks: as in `analyze`.
    """
    arguments = dict(locals())
    splits, nodes, edges, negatives, labels = map(lifted, (splits, nodes, edges, negatives, labels))
    team = team_for(ranks, splits, nodes, edges, negatives, labels)
    with team.checking():
        batch_size = None if batch_size is None else whole("batch_size", batch_size)
        undirected = flag("undirected", undirected)
        reader = AuditReader(column, src, dst)
        others = [(nodes, reader.all_nodes), (edges, reader.edges), (negatives, reader.negatives)]
        reads = [(splits, reader.splits), *(read for read in others if read[0] is not None)]
        shares = distribute_all(team, reads + label_reads(labels, splits))
    summaries = team.run(on_rank.inspect, shares, undirected, label="Auditing splits")
    is_divided = team.in_job or isinstance(splits, PerRank)
    facts = audit_facts(summaries, undirected, batch_size, is_divided)
    return AuditReport(facts, audit_frames(summaries), team.origin, Invocation(audit, arguments))
