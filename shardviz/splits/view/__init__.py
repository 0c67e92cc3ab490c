"""What a `SplitReport` looks like.

split_view   `SplitView`: the controls, and which blocks are shown
sample       one node type of a report, arranged for drawing
thresholds   each rank's nodes along the hash line, and its thresholds
panels       the graph, and the splits' sizes by rank and by class
graph        the layout and labels of a small graph, which a partition draws too
verdicts     what the ranks say of single nodes, in words and tables
"""

from shardviz.splits.view.split_view import SplitView

__all__ = ["SplitView"]
