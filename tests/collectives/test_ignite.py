"""Beside Ignite on the same ranks: equal where it is right, and true where it is not."""

import pytest
import torch
import torch.distributed as dist

from shardviz.collectives import all_gather, all_reduce, broadcast
from tests.collectives.values import exactly
from tests.references import require


@pytest.fixture(scope="module")
def beside_ignite(cluster):
    """Run `function(ignite.distributed, rank)` on each rank."""
    require("ignite")

    def on_rank(function):
        import ignite.distributed as idist

        idist.sync()
        return function(idist, dist.get_rank())

    return lambda function: cluster.run(on_rank, function)


@pytest.mark.parametrize("length", [1, 1023, 1025, 20_000])
def test_ascii_text(beside_ignite, length):
    def both(idist, rank):
        text = "abcd"[rank] * (length + rank)
        theirs = idist.all_gather(text), idist.broadcast(text, src=2)
        return (all_gather(text), broadcast(text, 2)), theirs

    for ours, theirs in beside_ignite(both):
        assert ours == theirs


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64], ids=str)
def test_tensors(beside_ignite, dtype):
    def both(idist, rank):
        mine = (torch.arange(6).reshape(2, 3) - rank).to(dtype)
        ours = [torch.cat(all_gather(mine)), broadcast(mine, 1)]
        theirs = [idist.all_gather(mine), idist.broadcast(mine.clone(), src=1)]
        for op in ("SUM", "MIN", "MAX", "PRODUCT"):
            ours.append(all_reduce(mine, op))
            theirs.append(idist.all_reduce(mine.clone(), op))
        return exactly(ours), exactly(theirs)

    for ours, theirs in beside_ignite(both):
        assert ours == theirs


@pytest.mark.parametrize("value", ["héllo", "日本語", 0.1, 2**24 + 1])
def test_what_ignite_gets_wrong(beside_ignite, value):
    def both(idist, rank):
        try:
            theirs = idist.all_gather(value)[0] if type(value) is str else idist.broadcast(value)
        except (UnicodeError, ValueError, RuntimeError):
            theirs = None
        return all_gather(value)[0], broadcast(value), theirs

    for gathered, sent, theirs in beside_ignite(both):
        assert exactly(gathered) == exactly(sent) == exactly(value)
        assert theirs != value
