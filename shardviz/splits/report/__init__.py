"""What an analysis gives.

split_report   `SplitReport`
facts          its typed facts
frames         its facts and DataFrames, from the ranks' summaries
findings       what is worth knowing; an audit shares some of these
comparison     who changes split between two reports
lookup         where single nodes are, and how a report reaches its ranks again
"""

from shardviz.splits.report.split_report import SplitReport

__all__ = ["SplitReport"]
