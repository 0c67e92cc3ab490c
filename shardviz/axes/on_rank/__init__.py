"""What each rank runs to check a plan. Importing this loads torch.

resharding  a reshard of real tiles, and a plan's reshards with the op between them
"""

from shardviz.axes.on_rank.resharding import CountedExchange, reshard, run

__all__ = ["CountedExchange", "reshard", "run"]
