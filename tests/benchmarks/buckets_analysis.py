"""Analyzing a large Parquet log beside just reading it."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import shardviz as sv
from tests.benchmarks.harness import Figure, best_time, case, peak_memory


def write_log(path, rows, distinct):
    """Every id once, among skewed draws. Returns each id's count."""
    random = np.random.default_rng(0)
    ids = (random.random(rows) ** 3 * distinct).astype(np.int64)
    ids[:: rows // distinct][:distinct] = random.permutation(distinct)
    pq.write_table(pa.table({"item": ids}), path)
    return np.bincount(ids)


@case()
def parquet(scale):
    rows, distinct = int(1e8 * scale), int(1e7 * scale)
    table, ranks = sv.buckets.Table("item", distinct), min(psutil.cpu_count(), 8)
    with tempfile.TemporaryDirectory() as folder, sv.Cluster(ranks) as cluster:
        path = Path(folder, "log.parquet")
        counts = write_log(path, rows, distinct)
        sv.buckets.analyze({"item": np.arange(1000)}, table, ranks=cluster)
        read = best_time(lambda: pq.read_table(path), 3)
        pa.default_memory_pool().release_unused()

        def analyze(loads_only):
            return sv.buckets.analyze(
                path, table, ranks=cluster, world_size=8, loads_only=loads_only
            )

        with peak_memory() as peak:
            report = analyze(False)
        by_rank = counts.reshape(8, -1)
        assert report.loads["ids"].tolist() == by_rank.sum(1).tolist()
        assert report.loads["unique_ids"].tolist() == (by_rank > 0).sum(1).tolist()
        assert report.hot_ids["count"].tolist() == np.sort(counts)[::-1][:20].tolist()
        assert analyze(True).loads["ids"].tolist() == by_rank.sum(1).tolist()

        peer = {"peer": "read_table", "peer_value": read, "note": f"{ranks} ranks"}
        name = "bucket analysis, 100M rows of Parquet, 10M distinct ids"
        yield Figure(name, best_time(lambda: analyze(False), 2), at_least=0.1, **peer)
        yield Figure("the same, memory over idle ranks", peak.bytes, "B", under=2e9)
        yield Figure(
            "the same, loads only", best_time(lambda: analyze(True), 3), at_least=0.5, **peer
        )
