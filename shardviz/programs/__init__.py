"""Which line of my model causes this collective, and what does it cost?

Names are imported on first use, so that each framework's process loads only its own half.
"""

from typing import TYPE_CHECKING

from shardviz.lazy import lazy_names

if TYPE_CHECKING:
    from shardviz.programs.pytorch.analysis import trace
    from shardviz.programs.report import ProgramReport
    from shardviz.programs.shardy.analysis import from_jax, from_mlir

__all__ = ["ProgramReport", "from_jax", "from_mlir", "trace"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "report": ["ProgramReport"],
        "shardy.analysis": ["from_jax", "from_mlir"],
        "pytorch.analysis": ["trace"],
    },
)
