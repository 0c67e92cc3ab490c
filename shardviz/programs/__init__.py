"""Which line of my model causes this collective, and what does it cost?

Names are imported on first use, so that each framework's process loads only its own half.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardviz.programs.pytorch.analysis import trace
    from shardviz.programs.report import ProgramReport
    from shardviz.programs.shardy.analysis import from_jax, from_mlir

__all__ = ["ProgramReport", "from_jax", "from_mlir", "trace"]

_HOMES = {
    "ProgramReport": "report",
    "from_jax": "shardy.analysis",
    "from_mlir": "shardy.analysis",
    "trace": "pytorch.analysis",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
