"""Which rank gets my embedding ids, and why is one overloaded?

- `model/`: tables, layouts and the rule that routes ids.
- `on_rank/`: what each rank runs.
- `analysis`: `analyze`, which checks the input, distributes it and collects the counts.
- `report/`: facts, DataFrames, findings and comparisons.
- `view/`: the controls, tables and charts.
- `kernels/`: the loops that touch every id, beneath `model/`.
- `suggestions/`: the fixes for an uneven load, beneath `report/`.
"""

from shardviz.buckets.analysis import analyze
from shardviz.buckets.model.bucketizing import bucketize
from shardviz.buckets.model.layout import Layout
from shardviz.buckets.model.mixed_tables import mixed_table_fault
from shardviz.buckets.model.tables import Table
from shardviz.buckets.on_rank import input_dist
from shardviz.buckets.report import BucketReport
from shardviz.buckets.suggestions import Suggestion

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
