import torch
from hypothesis import given
from hypothesis import strategies as st

from shardviz.splits.arrays import distinct
from shardviz.splits.on_rank.holdings import LEAST_PENDING, Holdings
from tests.splits.helpers import INT64

PART = st.lists(st.integers(-9, 9)) | st.lists(INT64) | st.lists(INT64).map(sorted)


@given(st.lists(PART, min_size=1, max_size=4))
def test_distinct_is_a_sorted_set(parts):
    found = distinct(*(torch.tensor(part, dtype=torch.int64) for part in parts))
    assert found.tolist() == sorted(set().union(*parts))


def test_what_a_rank_holds_follows_its_distinct_ids_and_not_its_rows():
    holdings, batch = Holdings(), torch.arange(1 << 20) % 1000
    for step in range(20):
        holdings.add(batch + step, 0)
        assert sum(map(len, holdings._parts[0])) <= LEAST_PENDING + 1020
    assert holdings.take()[0].tolist() == list(range(1019))
