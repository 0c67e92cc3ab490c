"""Counting ids under a mixed plan beside counting them row-wise, and streaming a loader."""

from dataclasses import replace

import numpy as np
import psutil
import torch

import shardviz as sv
from tests.benchmarks.harness import Figure, best_time, case, peak_memory

JOB = {"world_size": 64, "ranks_per_host": 8, "batch_size": 2048}
SHARDINGS = {
    "data_parallel": None,
    "table_wise": [5],
    "column_wise": [9, 17, 9, 40],
    "table_column_wise": [16, 18],
    "table_row_wise": range(24, 32),
    "row_wise": None,
    "grid_shard": range(48, 64),
}


def mixed_tables():
    """DLRM's tables, taking the seven types in turn."""
    types = list(SHARDINGS) * 4
    tables = zip(sv.datasets.dlrm_tables(), types, strict=False)
    return [replace(table, sharding=one, ranks=SHARDINGS[one]) for table, one in tables]


def ranks():
    return sv.Cluster(min(psutil.cpu_count(), 8))


@case(scales=False)
def mixed(scale):
    log, tables = sv.datasets.dlrm_log(int(32_768 * scale)), mixed_tables()
    row_wise = [replace(table, sharding=None, ranks=None) for table in tables]
    with ranks() as cluster:
        for name, loads_only in (("loads only", True), ("with suggestions", False)):

            def analyze(own, loads_only=loads_only):
                return sv.buckets.analyze(log, own, ranks=cluster, loads_only=loads_only, **JOB)

            assert analyze(tables).summary["ids"].equals(analyze(row_wise).summary["ids"])
            turns = [
                [best_time(lambda own=own: analyze(own), 1) for own in (tables, row_wise)]
                for _ in range(3 if loads_only else 2)
            ]
            ours, theirs = np.min(turns, 0).tolist()
            title = f"26 tables of all seven types on 64 ranks, 7M ids, {name}"
            yield Figure(title, ours, peer="row-wise", peer_value=theirs, at_least=1 / 1.5)


@case(scales=False)
def rows(scale):
    log, peaks = sv.datasets.dlrm_log(int(8192 * scale)), []
    with ranks() as cluster:
        for factor in (1, 1, 10**9):  # the first run warms up
            tables = [replace(table, rows=table.rows * factor) for table in mixed_tables()]
            with peak_memory() as peak:
                sv.buckets.analyze(log, tables, ranks=cluster, **JOB)
            peaks.append(peak.bytes)
    name = "memory for a mixed plan with 10^9 times the rows"
    yield Figure(name, peaks[2], "B", peer="the real rows", peer_value=peaks[1], under=2e8)


@case(scales=False)
def loader(scale):
    table, batches = sv.buckets.Table("item", 10**6), int(500 * scale)
    with ranks() as cluster:
        sv.buckets.analyze([1], table, ranks=cluster)
        made = ({"item": torch.arange(250_000)} for _ in range(batches))
        with peak_memory() as peak:
            report = sv.buckets.analyze(made, table, ranks=cluster, loads_only=True)
        assert report.loads["ids"].sum() == 250_000 * batches
    yield Figure("memory for a loader of 1 GB", peak.bytes, "B", under=2e8)
