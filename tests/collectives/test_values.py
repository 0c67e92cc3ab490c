"""all_gather and broadcast, on real ranks."""

import dataclasses
import hashlib

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from shardviz.collectives import all_gather, all_reduce, broadcast
from tests.collectives.values import DTYPES, NUMBERS, OTHERS, TEXTS, exactly, refusal

VALUES = [*TEXTS, *NUMBERS, *OTHERS]


def gathered_and_broadcast(value):
    rank = dist.get_rank()
    return exactly(all_gather(value)), exactly(broadcast(value if rank == 2 else None, src=2))


def check(cluster, values):
    assert (
        cluster.map(gathered_and_broadcast, values) == [(exactly(values), exactly(values[2]))] * 4
    )


@pytest.mark.parametrize("start", range(len(VALUES)))
def test_values_come_back_exactly(cluster, start):
    check(cluster, (VALUES * 2)[start : start + 4])


def test_views_of_tensors_and_all_dtypes_in_shapes_that_differ(cluster):
    def make(rank):
        tensors = [torch.arange(rank * 3).reshape(rank, 3).to(dtype).T for dtype in DTYPES]
        return [*tensors, *VALUES]

    found = cluster.run(lambda: exactly(all_gather(make(dist.get_rank()))))
    assert found == [exactly([make(rank) for rank in range(4)])] * 4


LEAVES = st.none() | st.integers() | st.floats() | st.binary() | st.text(st.characters())
NESTED = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(st.lists(NESTED, min_size=4, max_size=4))
def test_any_plain_values(cluster, values):
    check(cluster, values)


@pytest.mark.parametrize("size", [1023, 1024, 1025, 2047, 2048, 2049, 65535, 65536, 65537])
def test_lengths_around_each_change_of_method(cluster, size):
    check(cluster, ["", "x" * size, "é" * (size // 2) + "x" * (size % 2), torch.ones(3)])


def test_hundreds_of_megabytes_on_one_rank_and_none_on_another(cluster):
    def digests():
        pair = dist.new_group([0, 1])
        if dist.get_rank() > 1:
            return None
        text = "0123456789abcde\0" * 13_000_000 if dist.get_rank() == 1 else ""
        texts = [text, *all_gather(text, pair)]
        return [(len(one), hashlib.sha1(one.encode()).hexdigest()) for one in texts]

    (none, *first), (large, *second), *_ = cluster.run(digests)
    assert first == second == [none, large] and (none[0], large[0]) == (0, 208_000_000)


def test_results_share_no_memory_with_the_input(cluster):
    def change_results():
        mine = torch.zeros(3)
        for result in [*all_gather(mine), broadcast(mine), all_reduce(mine)]:
            result += 1
        return mine.tolist()

    assert cluster.run(change_results) == [[0, 0, 0]] * 4


def test_sub_groups_count_their_own_ranks(cluster):
    def in_odd_ranks():
        rank, group = dist.get_rank(), dist.new_group([1, 3])
        if rank % 2 == 0:
            return refusal(all_gather, rank, group)
        long = broadcast(str(rank) * 100_000, 1, group)
        total = all_reduce(torch.tensor(rank), "sum", group).item()
        return all_gather(rank, group), set(long), total

    outside, first, _, second = cluster.run(in_odd_ranks)
    assert first == second == ([1, 3], {"3"}, 4)
    assert "not in the group" in outside


def test_with_no_process_group_the_world_is_one():
    assert not dist.is_initialized()
    for value in VALUES:
        assert exactly(all_gather(value)) == exactly([value])
        assert exactly(broadcast(value)) == exactly(value)
    mine = torch.ones(2)
    assert all_reduce(mine, "product").add_(1).tolist() == [2, 2] and mine.tolist() == [1, 1]
    assert "Choose 0 to 0" in refusal(broadcast, 1, src=1)
    assert "allow_pickle=True" in refusal(all_gather, object())
    assert "not a ProcessGroup" in refusal(all_gather, 1, "world")


def test_other_objects_need_allow_pickle(cluster):
    @dataclasses.dataclass
    class Point:
        x: torch.Tensor

    def send():
        point = Point(torch.tensor(dist.get_rank()))
        refused = refusal(all_gather, [point] if dist.get_rank() == 1 else "fine")
        points = [*all_gather(point, allow_pickle=True), broadcast(point, 3, allow_pickle=True)]
        return refused, [one.x.item() for one in points]

    (refused, ranks), *others = cluster.run(send)
    assert others == [(refused, ranks)] * 3 and ranks == [0, 1, 2, 3, 3]
    assert refused.startswith("On rank 1: Cannot send a value of type Point")


DISAGREEMENTS = {
    "ranks 0-2 called all_reduce('sum')": lambda odd: all_reduce(1, "max" if odd else "sum"),
    "rank 3 called all_gather": lambda odd: all_gather(1) if odd else broadcast(1),
    "rank 3 called broadcast(src=1": lambda odd: broadcast(1, src=int(odd)),
    "allow_pickle=True": lambda odd: all_gather(1, allow_pickle=odd),
    "shape (3,)": lambda odd: all_reduce(torch.ones(2 + odd)),
    "torch.int16": lambda odd: all_reduce(torch.ones(2, dtype=torch.int16 if odd else None)),
    "rank 3 called all_reduce('sum') on a value": lambda odd: all_reduce(odd or torch.ones(2)),
    "the keys 'b'": lambda odd: all_reduce({"b" if odd else "a": 1}),
    "Cannot reduce the str on rank 3": lambda odd: all_reduce("1" if odd else 1),
    "On rank 3: Unknown op 'mean'": lambda odd: all_reduce(1, "mean" if odd else "sum"),
    "src=4 is not a rank": lambda odd: broadcast(1, src=4),
    "sparse_coo tensor": lambda odd: all_gather(torch.ones(2).to_sparse() if odd else 1),
    "no min or max": lambda odd: all_reduce(torch.tensor(1j), "min"),
}


@pytest.mark.parametrize("words", DISAGREEMENTS)
def test_all_ranks_get_the_same_error_and_carry_on(cluster, words):
    call = DISAGREEMENTS[words]
    results = cluster.run(lambda: (refusal(call, dist.get_rank() == 3), all_reduce(1)))
    assert results == [(results[0][0], 4)] * 4
    assert words in results[0][0]
