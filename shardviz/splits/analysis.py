"""Splitting a graph on ranks, and checking that they agree."""

from typing import Any

from shardviz.report import Invocation
from shardviz.runtime import Ranks
from shardviz.splits import on_rank
from shardviz.splits.preparation import prepare
from shardviz.splits.report import SplitReport
from shardviz.splits.rule import HashFunction
from shardviz.splits.tally import tally


def analyze(
    edges: Any = None,
    *,
    nodes: Any = None,
    val: float = 0.1,
    test: float = 0.1,
    method: str = "gigl",
    hash: HashFunction | None = None,
    seed: int = 0,
    anchor: str = "both",
    supervision: Any = None,
    src: str | None = None,
    dst: str | None = None,
    column: str | None = None,
    dtype: Any = None,
    labels: Any = None,
    deal: str | None = None,
    partition: Any = None,
    batch_size: int | None = None,
    focus: Any = None,
    ranks: Ranks = None,
    world_size: int | None = None,
) -> SplitReport:
    """Let each rank split its nodes, and check that every node is in one split everywhere.

    >>> sv.splits.analyze(nodes=range(7624), ranks=4).totals
    {'train': 6197, 'val': 718, 'test': 709}

    Args:
        edges: a 2 × E tensor, DataFrame or file, a dict of these by edge type, or a networkx or
            PyG graph. Its anchors are split, unless `nodes` is given; then it is only drawn.
        nodes: ids, a DataFrame or file, a dict of these by node type, or a graph (all its nodes).
        val, test, method, hash, seed: as in `split_nodes`.
        anchor, supervision: as in `split_edges`.
        src, dst, column: the columns that hold edges' ends, or nodes.
        dtype: "int32" or "int64", if the training job holds its ids otherwise than the input.
        labels: each node's class: an array by id, a dict or Series, a table of two columns, a dict
            of these by type, or the name of a graph's node attribute. PyG's `y` is the default.
        deal: who gets a row: "slices" by row number, or the rank of its "src" or "dst" node.
        partition: each node's rank, in the forms of `labels`. Without it, node n is on n % W.
        batch_size: check that all ranks would take the same number of batches.
        focus: nodes to describe in `members` and to draw the graph around.
        ranks: who does the work: a number of local ranks, a Cluster, or a job's ProcessGroup.
        world_size: the number of ranks that is asked about, by default those that work.
    """
    arguments = dict(locals())
    job = prepare(arguments)
    facts, frames = tally(job.run(on_rank.survey, label="Splitting nodes"), job.study, batch_size)
    origin = job.team.origin_for(job.study.partition.world_size)
    return SplitReport(facts, frames, origin, Invocation(analyze, arguments))
