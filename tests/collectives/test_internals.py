"""What the subjects build on: uneven exchanges, and failing together."""

import pytest
import torch
import torch.distributed as dist

from shardviz import InputError
from shardviz.collectives import all_reduce, exchange, together
from shardviz.collectives.codec import decode, encode
from shardviz.collectives.groups import CPU
from tests.collectives.values import DTYPES, exactly, refusal

COUNTS = [[0, 0, 0, 0], [1, 0, 2, 3], [4, 0, 0, 1], [2, 0, 1, 1]]  # by source, then target


def rows(source, target, dtype):
    return torch.tensor([source, target]).repeat(COUNTS[source][target], 1).to(dtype)


@pytest.mark.parametrize("known", [False, True])
def test_each_rank_gets_its_rows_in_the_order_of_their_sources(cluster, known):
    def swap():
        rank = dist.get_rank()
        counts = [row[rank] for row in COUNTS] if known else None
        sent = [torch.cat([rows(rank, target, dtype) for target in range(4)]) for dtype in DTYPES]
        return exactly([exchange(tensor, COUNTS[rank], None, counts) for tensor in sent])

    for rank, found in enumerate(cluster.run(swap)):
        counts = [row[rank] for row in COUNTS]
        wanted = [torch.cat([rows(source, rank, d) for source in range(4)]) for d in DTYPES]
        assert found == exactly([(tensor, counts) for tensor in wanted])


def outcome(error):
    try:
        with together():
            if error is not None:
                raise error
    except Exception as raised:
        return type(raised).__name__, str(raised), all_reduce(1)
    return None


def test_bad_input_on_some_ranks_is_one_error_on_all(cluster):
    assert cluster.map(outcome, [None] * 4) == [None] * 4
    bad = InputError("Bad row.")
    assert cluster.map(outcome, [bad] * 4) == [("InputError", "Bad row.", 4)] * 4
    assert cluster.map(outcome, [None, bad, bad, None]) == (
        [("InputError", "On ranks 1-2: Bad row.", 4)] * 4
    )


def test_a_crash_stays_itself_on_its_own_rank(cluster):
    found = cluster.map(outcome, [None, InputError("Bad row."), KeyError("k"), None])
    assert [kind for kind, _, _ in found] == ["RankError", "RankError", "KeyError", "RankError"]
    assert found[0][1].startswith("Rank 2 raised") and "KeyError: 'k'" in found[0][1]


def test_a_message_that_names_a_class_is_not_read_without_allow_pickle():
    message = encode(range(3), CPU, allow_pickle=True)
    assert "builtins.range" in refusal(decode, message)
    assert decode(message, allow_pickle=True) == range(3)
