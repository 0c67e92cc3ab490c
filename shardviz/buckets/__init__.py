"""Which rank gets my embedding ids, and why is one overloaded?"""

from shardviz.buckets.analysis import analyze
from shardviz.buckets.bucketizing import bucketize
from shardviz.buckets.fault import mixed_table_fault
from shardviz.buckets.layout import Layout
from shardviz.buckets.on_rank import input_dist
from shardviz.buckets.report import BucketReport
from shardviz.buckets.suggestions import Suggestion
from shardviz.buckets.tables import Table

__all__ = [
    "BucketReport",
    "Layout",
    "Suggestion",
    "Table",
    "analyze",
    "bucketize",
    "input_dist",
    "mixed_table_fault",
]
