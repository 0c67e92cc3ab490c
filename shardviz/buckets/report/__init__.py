"""What an analysis returns.

- `bucket_report`: `BucketReport`.
- `facts` and `frames`: its typed facts and its DataFrames, made from the ranks' summary.
- `headline`, `findings` and `plan_findings`: which rank is overloaded, and why.
- `comparison`: what changes between two reports.
"""

from shardviz.buckets.report.bucket_report import BucketReport

__all__ = ["BucketReport"]
