"""The facts and frames of a `PartitionReport`, from what the ranks sent."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from shardviz.splits.partition.model import PartitionOptions
from shardviz.splits.partition.on_rank.scoring import PartitionSummary, RankTraffic
from shardviz.splits.partition.report.facts import PartitionFacts

DRAWN = {
    f"{end}{part}": kind
    for end in ("src", "dst")
    for part, kind in (("_type", str), ("", str), ("_rank", "int64"))
}


def partition_facts(
    summaries: Sequence[PartitionSummary], options: PartitionOptions
) -> PartitionFacts:
    return PartitionFacts(
        edges=sum(one.rows for one in summaries),
        cut_edges=sum(one.cut_rows for one in summaries),
        undirected=options.undirected,
        adds_reverses=summaries[0].adds_reverses,
        has_train=summaries[0].has_train,
        batch_size=options.batch_size,
        fanout=list(options.fanout),
        run=options.run,
        missing=sum(one.missing for one in summaries),
        guesses=sorted({guess for one in summaries for guess in one.guesses}),
    )


def _total(parts: Sequence[RankTraffic]) -> RankTraffic:
    return RankTraffic(*map(sum, zip(*(vars(one).values() for one in parts), strict=True)))  # type: ignore[arg-type]


def partition_frames(
    summaries: Sequence[PartitionSummary], options: PartitionOptions
) -> dict[str, pd.DataFrame]:
    nodes, edges, train = np.sum([[one.nodes, one.edges, one.train] for one in summaries], axis=0)
    halo = _total([one.halo for one in summaries])
    nothing = RankTraffic(nodes * 0, nodes * 0, halo.cells * 0)
    fetches = _total([one.fetches or nothing for one in summaries])
    rank, batches = np.arange(len(nodes)), -(-train // options.batch_size)
    source, target = (halo.cells + fetches.cells).nonzero()
    columns = {
        "ranks": {
            "rank": rank,
            "nodes": nodes,
            "edges": edges,
            "halo_nodes": halo.remote,
            "train_nodes": train,
            "remote_share": fetches.remote / np.where(fetches.needed, fetches.needed, np.nan),
        },
        "batches": {
            "rank": rank,
            "batches": batches,
            "sampled_batches": batches.clip(max=summaries[0].sampled_batches),
            "sampled_nodes": fetches.needed,
            "remote_nodes": fetches.remote,
        },
        "traffic": {
            "source": source * options.run,
            "target": target * options.run,
            "halo_nodes": halo.cells[source, target],
            "fetches": fetches.cells[source, target],
        },
    }
    drawn = pd.DataFrame(list(summaries[0].drawn), columns=list(DRAWN)).astype(DRAWN)
    return {name: pd.DataFrame(content) for name, content in columns.items()} | {"edges": drawn}


def remote_share(batches: pd.DataFrame) -> float | None:
    """Of all the sampled nodes, if there are any."""
    sampled = int(batches["sampled_nodes"].sum())
    return int(batches["remote_nodes"].sum()) / sampled if sampled else None


def imbalance(counts: pd.Series) -> float:
    """The greatest over the mean."""
    return float(counts.max() / counts.mean()) if counts.any() else 1.0
