"""A report of each subject that is hard to draw."""

import jax
import numpy as np

import shardviz as sv
from tests.display.sample import HOSTILE

RANKS = 4096
NAMES = [*HOSTILE, "利用者が最近見た商品の一覧" * 4, "user_last_30_days_" * 6]


def plan():
    a, b, c = HOSTILE[:3]
    shape = (64, 32, 32, 48, 16)
    return sv.axes.resolve(
        sv.axes.elementwise(shape, shape),
        mesh={a: 16, b: 16, c: 16},
        operands=[(a, b, c, None, None), (None, None, a, b, c)],
        results=[(a, b, c, None, None)],
    )


def loads():
    random = np.random.default_rng(0)
    names = [*NAMES, *(f"table_{index}" for index in range(500 - len(NAMES)))]
    log = {name: random.zipf(1.1, 400) % 10**6 for name in names}
    tables = [sv.buckets.Table(name, rows=10**6) for name in names]
    return sv.buckets.analyze(log, tables, ranks=4, world_size=RANKS)


def splits():
    edges, _ = sv.datasets.community_graph(10_000)
    users = [f"{HOSTILE[0]}{node or ''}" for node in edges["src"]]
    typed = {(HOSTILE[1], NAMES[-2], HOSTILE[2]): {"src": users, "dst": edges["dst"] + 2**62}}
    return sv.splits.analyze(typed, ranks=4, world_size=RANKS)


def audit():
    return sv.splits.audit({name: range(i * 90, i * 90 + 100) for i, name in enumerate(NAMES)})


def mlp(x, up, down):
    hidden = x @ up
    return hidden @ down


def program():
    a, b = HOSTILE[1:3]
    mesh = jax.sharding.AbstractMesh((256, 16), (a, b), (jax.sharding.AxisType.Auto,) * 2)
    arguments = [
        jax.ShapeDtypeStruct(
            (4096, 4096), "float32", sharding=jax.NamedSharding(mesh, jax.P(*spec))
        )
        for spec in [(a, None), (a, b), (b, None)]
    ]
    return sv.programs.from_jax(mlp, *arguments)


def reports():
    with sv.Cluster(2) as cluster:
        status = cluster.status()
    return [plan(), loads(), splits(), audit(), program(), status]
