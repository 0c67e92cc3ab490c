"""Which line of my model causes this collective, and what does it cost?

model/        the records of a program, the same for both frameworks
on_rank/      what each rank runs to trace PyTorch code
analysis.py   `trace`, `trace_script`, `from_jax` and `from_mlir`
report/       typed facts, DataFrames, findings and comparisons
view/         what is drawn
jax/ torch/   from each framework's own terms to the records
sweeps/       a program in many settings

Names are imported on first use, so that each framework's process loads only its own half.
"""

from typing import TYPE_CHECKING

from shardviz.lazy import lazy_names

if TYPE_CHECKING:
    from shardviz.programs.analysis import from_jax, from_mlir, trace, trace_script
    from shardviz.programs.report import ProgramReport
    from shardviz.programs.report.estimate.estimate_report import Estimate
    from shardviz.programs.sweeps.analysis import sweep
    from shardviz.programs.sweeps.report import Sweep

__all__ = [
    "Estimate",
    "ProgramReport",
    "Sweep",
    "from_jax",
    "from_mlir",
    "sweep",
    "trace",
    "trace_script",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "report": ["ProgramReport"],
        "analysis": ["from_jax", "from_mlir", "trace", "trace_script"],
        "report.estimate.estimate_report": ["Estimate"],
        "sweeps.analysis": ["sweep"],
        "sweeps.report": ["Sweep"],
    },
)
