"""How a report is shown.

- `bucket_view`: the controls, and which blocks they give.
- `panels`: the charts of ids. `plan_panels`: those of ranks, hosts and shards.
- `sections`: the tables and sentences.
"""

from shardviz.buckets.view.bucket_view import BucketView

__all__ = ["BucketView"]
