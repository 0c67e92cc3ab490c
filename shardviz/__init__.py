"""See what landed on each rank, why, and what would be better.

Names are imported on first use, so that `import shardviz` loads neither torch, pandas nor plotly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardviz.errors import InputError, RankError, ShardvizError

if TYPE_CHECKING:
    from shardviz import axes, buckets, collectives, datasets, programs, splits
    from shardviz.io import File
    from shardviz.loading import load
    from shardviz.overview import dashboard
    from shardviz.report import Finding, Report
    from shardviz.runtime import Cluster, PerRank

__version__ = "0.1.0"

__all__ = [
    "Cluster",
    "File",
    "Finding",
    "InputError",
    "PerRank",
    "RankError",
    "Report",
    "ShardvizError",
    "axes",
    "buckets",
    "collectives",
    "dashboard",
    "datasets",
    "load",
    "programs",
    "splits",
]

_HOMES = {
    "Cluster": "runtime",
    "File": "io",
    "Finding": "report",
    "PerRank": "runtime",
    "Report": "report",
    "dashboard": "overview",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"shardviz.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"shardviz.{name}")
    raise AttributeError(f"module 'shardviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Register `%%ranks`. IPython calls this on `%load_ext shardviz`."""
    importlib.import_module("shardviz.runtime.magic").register(shell)
