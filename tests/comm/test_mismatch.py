import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardviz.comm.group import Group
from shardviz.comm.mismatch import Call, SplitSizes, matched, mismatches

WORLD, OTHER = Group(range(3), "0"), Group(range(3), "1")


def summed(sequence, group=WORLD):
    return Call("all_reduce", group, sequence, (4,), ("float32",), "sum")


@settings(derandomize=True)
@given(
    rank=st.integers(0, 2),
    sequence=st.integers(0, 3),
    change=st.sampled_from(
        [{"kind": "reduce"}, {"sizes": (2, 2)}, {"dtypes": ("int32",)}, {"reduction": "max"}]
    ),
)
def test_one_changed_call_is_found(rank, sequence, change):
    calls = {one: [summed(at) for at in range(4)] for one in range(3)}
    assert mismatches(calls, finished=calls) == []
    calls[rank][sequence] = replace(calls[rank][sequence], **change)
    (found,) = mismatches(calls)
    assert (found.sequence, found.is_certain, found.absent) == (sequence, True, set())
    usual = "all_reduce (sum) of 4 float32"
    assert [one for one, words in found.signatures.items() if words != usual] == [rank]


def test_calls_match_by_group_and_sequence_not_by_position():
    calls = {0: [summed(0), summed(0, OTHER)], 1: [summed(0, OTHER), summed(0)]}
    assert list(matched(calls)) == [{0: 0, 1: 1}, {0: 1, 1: 0}]
    assert mismatches(calls) == []  # nothing is known of rank 2


def test_a_record_that_starts_late_is_no_mismatch():
    assert mismatches({0: [summed(7), summed(8)], 1: [summed(8)]}, finished=[0, 1]) == []


@pytest.mark.parametrize("finished", [[], [1]])
def test_an_absent_rank_is_certainly_the_cause_only_if_it_has_finished(finished):
    (found,) = mismatches({0: [summed(0), summed(1)], 1: [summed(0)]}, finished)
    assert (found.sequence, found.absent, found.is_certain) == (1, {1}, bool(finished))


def test_a_certain_mismatch_comes_before_an_earlier_wait():
    odd = replace(summed(0, OTHER), sizes=(3,))
    calls = {0: [summed(0)], 1: [summed(0), summed(0, OTHER)], 2: [summed(0, Group([2])), odd]}
    assert [(one.group, one.position) for one in mismatches(calls)] == [(OTHER, 1), (WORLD, 0)]


@pytest.mark.parametrize(("room", "disputed"), [(12, 1), (16, 0), (20, 1), (None, 0)])
def test_a_message_must_fit_its_receiver(room, disputed):
    pair = Group.pair(1, 0)
    send, recv = Call("send", pair, 0, message_bytes=16), Call("recv", pair, 0, message_bytes=room)
    assert len(mismatches({0: [recv], 1: [send]})) == disputed


def test_a_receive_from_anyone_may_take_any_send():
    calls = {0: [Call("recv", None, 0)], 1: [Call("send", Group.pair(1, 0), 0)]}
    assert mismatches(calls, finished=calls) == []


@pytest.mark.parametrize(("expected", "ranks"), [(12, []), (8, [{4, 6}])])
def test_an_all_to_all_may_differ_in_size_if_its_splits_meet(expected, ranks):
    def exchange(size, *splits):
        return [Call("all_to_all", Group([4, 6]), 0, (size,), splits=SplitSizes(*splits))]

    calls = {4: exchange(2, (4, 4), (4, expected)), 6: exchange(4, (12, 4), (4, 4))}
    assert [set(one.signatures) for one in mismatches(calls)] == ranks


def test_matching_loads_no_framework():
    code = "import sys, shardviz.comm.mismatch; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not {"torch", "pandas", "shardviz.programs", "shardviz.report"} & loaded
