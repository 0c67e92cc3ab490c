"""What `analyze_partition` gives.

partition_report   `PartitionReport`
facts              its typed facts
frames             its facts and DataFrames, from the ranks' summaries
findings           what is worth knowing, and what changes between two partitions
metis              the partition that `suggest` offers
"""

from shardviz.splits.partition.report.partition_report import PartitionReport

__all__ = ["PartitionReport"]
