"""How a report is shown: `bucket_view` has the controls and tables, `panels` the charts."""

from shardviz.buckets.view.bucket_view import BucketView

__all__ = ["BucketView"]
