"""The views of this subject's reports.

plan_view     a plan: axes by factor, the steps, and the strategies side by side
tensor_views  one tensor's tiles, its reshard, and a run
panels        the controls and panels that they share
tile_plane    tiles drawn in the plane of two dims
chips         mesh axes as coloured chips
"""

from shardviz.axes.view.plan_view import PlanView
from shardviz.axes.view.tensor_views import ReshardView, RunView, TilesView

__all__ = ["PlanView", "ReshardView", "RunView", "TilesView"]
