"""What is worth knowing about a partition, and what changes between two."""

from collections.abc import Iterator, Mapping

import pandas as pd

from shardviz.report import Comparison, Finding, Origin
from shardviz.splits.partition.report.facts import PartitionFacts
from shardviz.splits.partition.report.frames import imbalance, remote_share
from shardviz.splits.report.findings import batch_findings, reading_findings
from shardviz.text import counted, listed

Frames = Mapping[str, pd.DataFrame]

NEAR_RANDOM = 0.8  # of the edge cut that owners drawn at random would give
UNEVEN = 1.25  # times the mean
LEAST_EXCESS = 10  # nodes or edges over the mean


def partition_findings(facts: PartitionFacts, frames: Frames) -> Iterator[Finding]:
    ranks = frames["ranks"]
    if not facts.edges:
        yield Finding("no-edges", "warning", "There are no edges. Check the input.")
    random_cut = 1 - ((ranks["nodes"] / max(1, ranks["nodes"].sum())) ** 2).sum()
    if facts.cut_edges and facts.edge_cut >= NEAR_RANDOM * random_cut:
        yield Finding(
            "high-edge-cut",
            "warning",
            f"The edge cut is {facts.edge_cut:.1%}, where owners drawn at random would give "
            f"{random_cut:.1%}. Ranks hold {counted(int(ranks['halo_nodes'].sum()), 'halo node')} "
            f"beside the {ranks['nodes'].sum():,} that they own. report.suggest() tries METIS.",
        )
    uneven = [
        f"rank {ranks[name].idxmax()} has {imbalance(ranks[name]):.2f}× its share of the {name} "
        f"({ranks[name].max():,})"
        for name in ("nodes", "edges")
        if imbalance(ranks[name]) > UNEVEN
        and ranks[name].max() >= ranks[name].mean() + LEAST_EXCESS
    ]
    if uneven:
        yield Finding(
            "uneven-partition",
            "warning",
            f"Of {len(ranks):,} ranks, {listed(uneven)}. The fullest rank sets the memory that "
            "every machine needs; weight the nodes by their edges when you partition.",
        )
    if facts.has_train and not ranks["train_nodes"].any():
        yield Finding("empty-split", "warning", "Nothing is in train=. Check the input.")
    yield from batch_findings(pd.DataFrame({"train": ranks["train_nodes"]}), facts.batch_size)
    yield from _assumptions(facts, frames)
    yield from reading_findings(facts.missing, facts.guesses)


def _assumptions(facts: PartitionFacts, frames: Frames) -> Iterator[Finding]:
    said = []
    if not facts.undirected:
        said.append(
            "A rank holds only the edges into its nodes; undirected=True adds the reverses."
        )
    elif facts.edges and not facts.adds_reverses:
        said.append("The edges are listed in both directions already, so no reverses were added.")
    if not facts.has_train:
        said.append("Every node is taken for a training node; train= names them.")
    if facts.fanout:
        sampled, every = (
            int(frames["batches"][name].sum()) for name in ("sampled_batches", "batches")
        )
        part = f"{sampled:,} of " * (sampled < every)
        said.append(
            f"Fetches are those of {part}an epoch's {counted(every, 'batch', 'batches')} "
            f"of {counted(facts.batch_size, 'seed')}, with no cache."
        )
    if said:
        yield Finding("partition-assumptions", "info", " ".join(said))


def compare_partitions(
    facts: tuple[PartitionFacts, PartitionFacts], frames: tuple[Frames, Frames], origin: Origin
) -> Comparison:
    cuts, remote = [one.edge_cut for one in facts], [remote_share(one["batches"]) for one in frames]
    shares: dict[str, list] = {"edge cut": cuts}
    headline = f"The edge cut goes from {cuts[0]:.1%} to {cuts[1]:.1%}"
    if None not in remote:
        shares["remote sampled nodes"] = remote
        headline += f", and sampled nodes that are remote from {remote[0]:.1%} to {remote[1]:.1%}"
    counts = {
        name: [int(one["ranks"][name].max()) for one in frames]
        for name in ("nodes", "edges", "halo_nodes", "train_nodes")
    }
    counts["batches"] = [int(one["batches"]["batches"].max()) for one in frames]
    tables = {
        title: pd.DataFrame(
            [[name, *pair] for name, pair in rows.items()], columns=["measure", "before", "after"]
        )
        for title, rows in (("shares", shares), ("fullest_rank", counts))
    }
    setups = [
        {
            "edges": one.edges,
            "ranks": len(own["ranks"]),
            "undirected": one.undirected,
            "fanout": one.fanout,
            "batch_size": one.batch_size,
            "training nodes": int(own["ranks"]["train_nodes"].sum()),
        }
        for one, own in zip(facts, frames, strict=True)
    ]
    unlike = [
        f"{name} ({was} and {setups[1][name]})"
        for name, was in setups[0].items()
        if was != setups[1][name]
    ]
    message = f"The reports also differ in {listed(unlike, 6)}, which moves these figures too."
    findings = [Finding("unlike-partitions", "info", message)] if unlike else []
    return Comparison(
        headline, tables, origin, findings=findings, title="What crosses ranks", unit="percent"
    )
