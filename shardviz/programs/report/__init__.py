"""The report on a program.

program_report   its class
facts, frames    what it holds, and saves
findings         those of either framework; each one's own are in `jax/` and `torch/`
comparison       what changes from one program to another
"""

from shardviz.programs.report.program_report import ProgramReport

__all__ = ["ProgramReport"]
