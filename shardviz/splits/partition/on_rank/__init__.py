"""What each rank runs for `analyze_partition`.

reading    streaming edges into counts, halos and, if they are needed, the edges themselves
sampling   neighbour sampling from each rank's training nodes, over edges that no rank has all of
scoring    `score`, and what it returns; `collect`, which hands the graph to METIS
"""

from shardviz.splits.partition.on_rank.scoring import collect, score

__all__ = ["collect", "score"]
