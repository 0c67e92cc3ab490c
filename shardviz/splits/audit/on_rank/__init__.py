"""What each rank runs for `audit`.

reading    from a rank's shares to the distinct nodes or edges that it has in each split
checking   `inspect`, in which owners find the offending nodes or edges, and what it returns
"""

from shardviz.splits.audit.on_rank.checking import inspect

__all__ = ["inspect"]
