"""Gathering strings on 2 ranks, beside `all_gather_object` and Ignite."""

import statistics
import time

import torch.distributed as dist

import shardviz as sv
from tests.benchmarks.harness import Figure, case

SIZES = {"1 KB": 10**3, "10 KB": 10**4, "100 KB": 10**5, "1 MB": 10**6, "10 MB": 10**7}
SIZES["100 MB"] = 10**8


def all_gather_object(text):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, text)
    return gathered


def ignite(text):
    import ignite.distributed as idist

    return idist.all_gather(text)


def take_turns(peer, size, repeats):
    """On a rank: our times and the peer's. They alternate, so that both meet the same noise."""
    texts = [letter * size for letter in "ab"]
    times = {sv.collectives.all_gather: [], peer: []}
    for gather in times:
        assert gather(texts[dist.get_rank()]) == texts
    for _ in range(repeats):
        for gather, taken in times.items():
            dist.barrier()
            start = time.perf_counter()
            gathered = gather(texts[dist.get_rank()])
            taken.append(time.perf_counter() - start)
            del gathered
    return list(times.values())


def gather_race(cluster, name, size, peer, repeats, at_least):
    by_rank = cluster.run(take_turns, peer, size, repeats)
    ours, theirs = (statistics.median(map(max, *side)) for side in zip(*by_rank, strict=True))
    title, note = f"all_gather of a {name} string on 2 ranks", "median, slower rank"
    return Figure(title, ours, peer=peer.__name__, peer_value=theirs, at_least=at_least, note=note)


@case(scales=False)
def strings(scale):
    with sv.Cluster(2) as cluster:
        for name, size in SIZES.items():
            repeats = min(300, max(5, 10**8 // size))
            yield gather_race(cluster, name, int(size * scale), all_gather_object, repeats, 1)
        yield gather_race(cluster, "1 MB", int(10**6 * scale), ignite, 9, 50)
