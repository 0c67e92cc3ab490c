"""The outcome of scoring a partition."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

import pandas as pd

from shardviz.report import Finding, Invocation, Report
from shardviz.splits.partition.model import MODULO
from shardviz.splits.partition.on_rank.scoring import GraphPart
from shardviz.splits.partition.report import findings, frames, metis
from shardviz.splits.partition.report.facts import PartitionFacts
from shardviz.text import counted


@dataclass(frozen=True)
class PartitionInvocation(Invocation):
    """A call of `analyze_partition`, through which a report has the ranks hand over the graph."""

    collect: Callable[[Mapping[str, Any]], list[GraphPart]]


class PartitionReport(Report[PartitionFacts]):
    """What each rank owns, holds and must fetch under one partition of a graph.

    >>> ring = [(0, 1), (1, 2), (2, 3), (3, 0)]
    >>> report = sv.splits.analyze_partition(ring, [0, 0, 1, 1], undirected=True)
    >>> report.edge_cut, report.ranks["halo_nodes"].tolist()
    (0.5, [2, 2])
    """

    kind = "partition"
    view = "shardviz.splits.partition.view:PartitionView"
    facts_type = PartitionFacts

    @property
    def edge_cut(self) -> float:
        """The share of edges whose ends are on two ranks."""
        return self.facts.edge_cut

    @property
    def remote_share(self) -> float | None:
        """The share of all sampled nodes that another rank owns; None without a `fanout`."""
        return frames.remote_share(self.batches)

    @property
    def ranks(self) -> pd.DataFrame:
        """[rank, nodes, edges, halo_nodes, train_nodes, remote_share]; sampling gives the last."""
        return self._frames["ranks"]

    @property
    def batches(self) -> pd.DataFrame:
        """[rank, batches, sampled_batches, sampled_nodes, remote_nodes], for one epoch."""
        return self._frames["batches"]

    @property
    def traffic(self) -> pd.DataFrame:
        """[source, target, halo_nodes, fetches]: nodes that `source` owns and `target` needs."""
        return self._frames["traffic"]

    def suggest(self) -> "list[PartitionSuggestion]":
        """A METIS partition that is balanced on training nodes, if it does better than this one.

        It needs pymetis, and brings the whole graph to this process. Inside a job, every rank must
        call it.
        """
        call = cast(PartitionInvocation, self._require_invocation("suggest a partition"))
        metis.require_metis(self.facts.edges)
        ranks, given = len(self.ranks), call.arguments["parts"]
        if ranks == 1 or not self.facts.edges:
            return []
        listed = None if isinstance(given, str) and given == MODULO else given
        with call.same_input():
            graph = call.collect(call.arguments)
            parts = metis.metis_parts(graph, listed, ranks, call.arguments["seed"])
            report = self.rerun(parts=parts, world_size=ranks)
        before, after = (int(one.batches["batches"].max()) for one in (self, report))
        is_better = report.edge_cut < self.edge_cut or after < before
        return [PartitionSuggestion("metis", self.edge_cut, parts, report)] if is_better else []

    def _headline(self) -> str:
        facts, ranks = self.facts, counted(len(self.ranks), "rank")
        text = (
            f"The edge cut on {ranks} is {self.edge_cut:.1%} ({facts.cut_edges:,} of "
            f"{counted(facts.edges, 'edge')})"
        )
        share = self.remote_share
        return text if share is None else f"{text}, and {share:.0%} of sampled nodes are remote"

    def _findings(self) -> Iterable[Finding]:
        return findings.partition_findings(self.facts, self.frames)

    def _compare(self, other: Self) -> Report:
        return findings.compare_partitions(
            (self.facts, other.facts), (self.frames, other.frames), other.origin
        )


@dataclass(frozen=True, eq=False)
class PartitionSuggestion:
    """Another partition of the same graph, and its `report`, made with the same options."""

    name: str
    before: float  # the edge cut as things are
    parts: pd.Series | dict[str, pd.Series] = field(repr=False)  # each node's rank, or so by type
    report: PartitionReport

    @property
    def edge_cut(self) -> float:
        return self.report.edge_cut

    def __repr__(self) -> str:
        train = self.report.ranks["train_nodes"]
        return (
            f"{self.name}: an edge cut of {self.edge_cut:.1%} in place of {self.before:.1%}, with "
            f"{train.min():,} to {train.max():,} training nodes a rank"
        )
