"""The two reports. Each has its facts, its frames and its findings.

files        what both say of the files that they were read from
comparison   two profiles
"""

from shardviz.jobs.report.hang_report import HangReport
from shardviz.jobs.report.profile_report import ProfileReport

__all__ = ["HangReport", "ProfileReport"]
