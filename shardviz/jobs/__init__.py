"""Which rank hung my job, and which one slows it down? From the files that its ranks left.

model/        what a dump or a trace is reduced to, and what follows from all of them together
on_rank/      finding, reading and reducing the files, and profiling a function
analysis.py   `hang` and `profile`
report/       typed facts, DataFrames, findings and comparisons
view/         what is drawn
"""

from typing import TYPE_CHECKING

from shardviz.lazy import lazy_names

if TYPE_CHECKING:
    from shardviz.jobs.analysis import hang, profile
    from shardviz.jobs.report import HangReport, ProfileReport

__all__ = ["HangReport", "ProfileReport", "hang", "profile"]

__getattr__, __dir__ = lazy_names(
    __name__, {"report": ["HangReport", "ProfileReport"], "analysis": ["hang", "profile"]}
)
