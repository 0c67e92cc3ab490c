"""What each rank runs: `input_dist` in a job, and the counting behind an analysis.

- `input_distribution`: `input_dist`, which sends a batch to the ranks that own its ids.
- `summary`: `summarize`, the one pass over a rank's share. It uses all of the following.
- `id_log`: the forms that ids come in.
- `spool`: a data loader's batches, kept on disk.
- `schedule`: which rank of the world sends each row, and in which step.
- `loads`: running counts by bucket, step and sender.
- `distinct`: counts by id, in bounded memory.
- `fitting`: the candidate fixes, fitted to those counts.
- `engines`: the steps that touch every id, in plain torch and through the CPU's kernels.
"""

from shardviz.buckets.on_rank.input_distribution import input_dist
from shardviz.buckets.on_rank.summary import Request, Summary, largest_ids, summarize

__all__ = ["Request", "Summary", "input_dist", "largest_ids", "summarize"]
