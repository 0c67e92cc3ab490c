"""The views of this subject's reports."""

from shardviz.axes.view.op import PlanView
from shardviz.axes.view.tensor import ReshardView, RunView, TilesView

__all__ = ["PlanView", "ReshardView", "RunView", "TilesView"]
