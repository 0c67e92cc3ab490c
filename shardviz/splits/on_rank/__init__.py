"""What ranks run.

    reading ── holdings ── ledger.decide ── owners ── Ledger ── sampling, labels, neighbourhood

A rank streams its pieces into the distinct nodes that it holds, splits them, and sends each
decision to the node's owner. Owners compare and count; only sums and samples reach the report.
"""

from shardviz.splits.on_rank.membership import compare, members, write_members
from shardviz.splits.on_rank.splitting import split_edges, split_nodes
from shardviz.splits.on_rank.surveying import survey

__all__ = ["compare", "members", "split_edges", "split_nodes", "survey", "write_members"]
