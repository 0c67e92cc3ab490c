"""What an analysis returns.

- `bucket_report`: `BucketReport`.
- `facts` and `frames`: its typed facts and its DataFrames, made from the ranks' summary.
- `findings`: why a rank is overloaded.
- `comparison`: what changes between two reports.
"""

from shardviz.buckets.report.bucket_report import BucketReport

__all__ = ["BucketReport"]
