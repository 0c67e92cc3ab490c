"""CUDA tensors stay on the device, over the cluster's own backend and over NCCL alone."""

import os

import pytest
import torch
import torch.distributed as dist

import shardviz as sv
from shardviz.collectives import all_gather, all_reduce, broadcast, exchange
from tests.collectives.values import DTYPES, TEXTS, exactly, refusal

pytestmark = pytest.mark.gpu


def nccl_group():
    """NCCL takes several ranks on one GPU if each claims a host of its own."""
    os.environ.update(NCCL_HOSTID=f"host{dist.get_rank()}", NCCL_IB_DISABLE="1")
    return dist.new_group(backend="nccl")


def use_every_collective(backend):
    rank, group = dist.get_rank(), nccl_group() if backend == "nccl" else None
    texts = [*TEXTS, "é" * 100_000]
    assert [all_gather(text * rank, group) for text in texts] == [
        [text * source for source in range(4)] for text in texts
    ]
    for dtype in DTYPES:
        mine = torch.full((4,), rank + 1).to(dtype).cuda()
        everyone = torch.arange(1, 5).to(dtype)
        pairs = [
            (all_gather(mine[:rank], group)[3], torch.full((3,), 4)),
            (broadcast(mine, 2, group), torch.full((4,), 3)),
            (all_reduce(mine, "sum", group), torch.full((4,), 10)),
            (all_reduce(mine, "product", group), torch.full((4,), 24)),
            (exchange(mine, [1] * 4, group)[0], everyone),
        ]
        for found, wanted in pairs:
            assert found.is_cuda and exactly(found.cpu()) == exactly(wanted.to(dtype)), dtype
    on_host = all_reduce(torch.tensor(rank), "max", group)
    assert on_host.is_cpu and on_host == 3
    return refusal(all_reduce, torch.ones(1, device="cuda" if rank else "cpu"), "sum", group)


@pytest.mark.parametrize("backend", ["the cluster's", "nccl"])
def test_collectives_on_cuda(backend):
    with sv.Cluster(4, device="cuda") as cluster:
        (message,) = set(cluster.run(use_every_collective, backend))
    assert "(cpu)" in message and "(cuda)" in message
