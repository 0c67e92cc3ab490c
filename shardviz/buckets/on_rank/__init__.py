"""What each rank runs: `input_dist` in a job, and the counting behind an analysis."""

from shardviz.buckets.on_rank.distribution import input_dist
from shardviz.buckets.on_rank.summary import Request, Summary, largest_ids, summarize

__all__ = ["Request", "Summary", "input_dist", "largest_ids", "summarize"]
