"""What an audit gives.

audit_report   `AuditReport`
facts          its typed facts
frames         its facts and DataFrames, from the ranks' summaries
findings       what is worth knowing
"""

from shardviz.splits.audit.report.audit_report import AuditReport

__all__ = ["AuditReport"]
