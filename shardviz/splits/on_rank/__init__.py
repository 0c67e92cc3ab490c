"""What each rank runs, given a process group.

A rank streams its shares into the distinct nodes that it holds, splits them, and sends each
decision to the node's owner. Owners compare and count; only sums and samples reach the report.

splitting    `split_nodes` and `split_edges`, for a training job
checking     `survey`, which `analyze` runs
membership   every node's split, and the changes between two analyses
reading      streaming shares, and labels
held_nodes   the distinct nodes of each rank of the world
owners       sending decisions to owners, who find the conflicts
sampling     the nodes and edges that a report shows
names        from keys back to string ids
agreement    the options and dtypes that ranks must have in common
summaries    what ranks send to the report
"""

from shardviz.splits.on_rank.checking import survey
from shardviz.splits.on_rank.membership import compare, members, write_members
from shardviz.splits.on_rank.splitting import split_edges, split_nodes

__all__ = ["compare", "members", "split_edges", "split_nodes", "survey", "write_members"]
