"""Splitting ids, and checking a large graph."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shardviz as sv
from shardviz.splits.model.hashing import Hashed
from shardviz.splits.model.rule import SplitRule
from tests.benchmarks.harness import Figure, best_time, case, peak_memory, race
from tests.splits import reference


def random_ids(shape, below):
    return torch.from_numpy(np.random.default_rng(0).integers(0, below, shape))


def all_equal(ours, theirs):
    return all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@case()
def split_nodes(scale):
    wide = random_ids(int(30_000_000 * scale), 2**40)
    for name, ids, at_least in (("int64", wide, 8), ("int32", wide.int(), None)):
        yield race(
            f"split_nodes, 30M {name} ids",
            lambda ids=ids: sv.splits.split_nodes(ids),
            "plain torch",
            lambda ids=ids: reference.gigl(ids),
            equal=all_equal,
            at_least=at_least,
            touched_bytes=ids.nbytes,
        )


def analysis(name, source, edges):
    """Time and memory of `analyze` on 4 ranks. The input counts if it is in memory."""
    totals = list(map(len, reference.gigl(edges.flatten().bincount().nonzero()[:, 0])))
    with sv.Cluster(4) as cluster:
        sv.splits.analyze(edges[:, :1000], ranks=cluster)
        with peak_memory() as peak:
            report = sv.splits.analyze(source, ranks=cluster)
        assert list(report.totals.values()) == totals, f"{name}: the totals differ from torch's"
        seconds = best_time(lambda: sv.splits.analyze(source, ranks=cluster), 1)
    yield Figure(name, seconds)
    held = peak.bytes + edges.nbytes * (source is edges)
    yield Figure(f"{name}: memory", held, "B", under=3 * edges.nbytes)


@case()
def edges_in_memory(scale):
    edges = random_ids((2, int(100_000_000 * scale)), int(10_000_000 * scale))
    yield from analysis("analyze, 100M edges among 10M nodes", edges, edges)


@case()
def edges_in_parquet(scale):
    edges = random_ids((2, int(100_000_000 * scale)), int(10_000_000 * scale))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edges.parquet")
        table = pa.table({"src": edges[0].numpy(), "dst": edges[1].numpy()})
        pq.write_table(table, path, use_dictionary=False)
        yield from analysis("analyze, the same from Parquet", path, edges)


@case(gpu=True)
def labels_on_a_gpu(scale):
    ids = torch.randint(2**40, (int(500_000_000 * scale),), device="cuda")

    def finished(result):
        torch.cuda.synchronize()
        return result

    def ours():
        hashed = Hashed(ids, SplitRule())
        return finished(hashed.label(hashed.extent)[0])

    def theirs():
        _, is_val, is_test = reference.gigl_masks(reference.hashed(ids), 0.1, 0.1)
        return finished(is_val.byte() + 2 * is_test.byte())

    name = "GPU: split labels of 500M ids"
    figure = race(name, ours, "plain torch", theirs, equal=torch.equal, at_least=25)
    yield figure
    read = best_time(lambda: finished(ids.sum()))
    yield Figure(name, figure.value, peer="one read", peer_value=read, at_least=0.5)
