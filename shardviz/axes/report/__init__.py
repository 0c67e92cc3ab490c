"""The reports of this subject, and what they are made of.

plan, reshard, tiles, run  one report each
base                       what the first three share
facts, frames              the typed facts and the DataFrames
findings, suggestions      what is worth knowing, and annotations that move less
comparison                 what changes between two reports
"""

from shardviz.axes.report.plan import Plan
from shardviz.axes.report.reshard import Reshard
from shardviz.axes.report.run import Run
from shardviz.axes.report.tiles import Tiles

__all__ = ["Plan", "Reshard", "Run", "Tiles"]
