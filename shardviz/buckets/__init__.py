"""Which rank gets my embedding ids, and why is one overloaded?"""

from shardviz.buckets.layout import Layout
from shardviz.buckets.tables import Table

__all__ = ["Layout", "Table"]
