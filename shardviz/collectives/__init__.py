"""Collectives for any value, of any size. With no process group they act as a world of one.

>>> sv.collectives.all_gather("héllo")
['héllo']

The names outside `__all__` are for the code that shardviz itself runs on ranks.
"""

from shardviz.collectives.failures import together as together
from shardviz.collectives.groups import group_device as group_device
from shardviz.collectives.groups import rank_and_size as rank_and_size
from shardviz.collectives.groups import use_device as use_device
from shardviz.collectives.reduction import all_reduce
from shardviz.collectives.transport import exchange as exchange
from shardviz.collectives.values import all_gather, broadcast

__all__ = ["all_gather", "all_reduce", "broadcast"]
