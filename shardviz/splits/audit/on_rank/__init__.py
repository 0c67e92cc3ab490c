"""What each rank runs for `audit`.

reading    from a rank's shares to the distinct nodes or edges that it has in each split
checking   `inspect`, and what it returns; the owners of nodes find those that offend
edges      so do the owners of edges and triples
relations  relations that repeat others, and the held-out triples that follow from train
timing     held-out rows that are older than training rows, or whose user or item is new
"""

from shardviz.splits.audit.on_rank.checking import inspect

__all__ = ["inspect"]
