"""Which mesh axes each factor of an op gets, why, and what has to move.

>>> plan = sv.axes.resolve(
...     sv.axes.matmul((8, 32), (32, 16)),
...     mesh={"x": 4, "y": 2},
...     operands=[("x", "y"), ("y", "x")],
...     results=[("x", None)],
... )
>>> plan.operands
[[{}, {"y"}], [{"y"}, {"x"}]]

Neither torch nor JAX is imported until one of their objects is asked for.

analysis    the questions that users ask
model       meshes, shardings, rules and reshards as values
notation    the same as Shardy, JAX and DTensor write them
ops         the rules of common ops
strategies  how factors get their axes
on_rank     reshards of real tiles
report      plans, their frames, findings and suggestions
view        what is drawn
"""

from shardviz.axes.analysis import reshard_plan, resolve, tiles
from shardviz.axes.model.mesh import Mesh
from shardviz.axes.model.rule import Rule
from shardviz.axes.model.sharding import Sharding
from shardviz.axes.notation.forms import as_mesh, as_rule, as_sharding
from shardviz.axes.ops.products import convolution, einsum, elementwise, matmul
from shardviz.axes.ops.rearrangements import (
    concatenate,
    gather,
    pad,
    reduce,
    reshape,
    reverse,
    slice,
    sort,
    transpose,
)
from shardviz.axes.report import Reshard, Tiles
from shardviz.axes.report.plan import Plan
from shardviz.axes.report.run import Run

__all__ = [
    "Mesh",
    "Plan",
    "Reshard",
    "Rule",
    "Run",
    "Sharding",
    "Tiles",
    "as_mesh",
    "as_rule",
    "as_sharding",
    "concatenate",
    "convolution",
    "einsum",
    "elementwise",
    "gather",
    "matmul",
    "pad",
    "reduce",
    "reshape",
    "reshard_plan",
    "resolve",
    "reverse",
    "slice",
    "sort",
    "tiles",
    "transpose",
]
