"""Is every node in the same split on every rank? The "gigl" method agrees with GiGL.

>>> edges, _ = sv.datasets.community_graph(500)
>>> sv.splits.analyze(edges, ranks=4).conflict_count
0
"""

from shardviz.splits.analysis import analyze
from shardviz.splits.audit.analysis import audit
from shardviz.splits.audit.report import AuditReport
from shardviz.splits.on_rank import split_edges, split_nodes
from shardviz.splits.report import SplitReport

__all__ = ["AuditReport", "SplitReport", "analyze", "audit", "split_edges", "split_nodes"]
