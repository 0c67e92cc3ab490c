"""Ranks that issue different collectives. Untraced, these programs hang or abort."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardviz as sv


@pytest.fixture(scope="module")
def cluster():
    with sv.Cluster(2) as cluster:
        yield cluster


def mismatched(cluster, usual, odd):
    def step():
        dist.barrier()
        (odd if dist.get_rank() else usual)(torch.ones(4))

    report = sv.programs.trace(step, ranks=cluster)
    assert report.headline.startswith("Collective mismatch at collective 2: ")
    assert (report.findings[0].code, report.findings[0].severity) == ("ranks-part", "error")
    return dict(zip(report.parting["ranks"], report.parting["did"], strict=True)), report


@pytest.mark.parametrize(
    ("odd", "did"),
    [
        (lambda x: dist.all_reduce(x[:3]), "issued all_reduce (sum) of 3 float32 on world"),
        (lambda x: dist.all_reduce(x.int()), "issued all_reduce (sum) of 4 int32 on world"),
        (lambda x: dist.broadcast(x, 1), "issued broadcast of 4 float32, root 1 on world"),
        (lambda x: None, "returned"),
    ],
    ids=["size", "dtype", "kind", "none"],
)
def test_the_first_difference_is_shown(cluster, odd, did):
    actions, report = mismatched(cluster, dist.all_reduce, odd)
    assert actions == {"rank 0": "issued all_reduce (sum) of 4 float32 on world", "rank 1": did}
    assert report.parting["code"][0].startswith("(odd if dist.get_rank()")


def test_a_message_that_is_never_sent(cluster):
    actions, _ = mismatched(cluster, lambda x: dist.recv(x, 1), lambda x: None)
    assert actions == {"rank 0": "issued recv from 1", "rank 1": "returned"}


def test_the_same_call_from_two_lines_is_no_mismatch(cluster):
    def step():
        if dist.get_rank():
            dist.broadcast(torch.empty(4), 0)
        else:
            dist.broadcast(torch.ones(4), 0)

    report = sv.programs.trace(step, ranks=cluster)
    assert (report.findings, report.moved_bytes, len(report.collectives)) == ([], 16, 1)


def test_an_error_of_the_users_own_is_raised(cluster):
    with pytest.raises(sv.RankError, match="Rank 1 raised ZeroDivisionError"):
        mismatched(cluster, dist.all_reduce, lambda x: 1 / 0)


def test_the_clusters_group_outlasts_a_function_that_destroys_it(cluster):
    sv.programs.trace(lambda: dist.destroy_process_group(), ranks=cluster)
    assert len(sv.programs.trace(dist.barrier, ranks=cluster).collectives) == 1


def test_after_a_hang(cluster):
    def step():
        dist.barrier()
        time.sleep(60 * dist.get_rank())
        dist.barrier()

    cluster.restart()  # the tracer's imports take longer than the timeout
    cluster.timeout = 2
    try:
        report = sv.programs.trace(step, ranks=cluster)
    finally:
        cluster.timeout = 600
    assert list(report.parting["did"]) == [
        "issued barrier on world",
        "was outside any collective",
    ]
    assert report.parting["code"][1] == "time.sleep(60 * dist.get_rank())"
    assert "timeout=2" in report.findings[0].message


def test_after_gloo_aborts_on_an_all_to_all_whose_sizes_do_not_meet(cluster):
    actions, _ = mismatched(
        cluster,
        lambda x: dist.all_to_all_single(torch.empty(4), x, [2, 2], [2, 2]),
        lambda x: dist.all_to_all_single(torch.empty(3), x, [2, 1], [3, 1]),
    )
    assert actions == {
        "rank 0": "issued all_to_all expecting 8 bytes from rank 1 on world",
        "rank 1": "issued all_to_all with 12 bytes for rank 0 on world",
    }


def test_after_gloo_aborts_on_a_message_that_does_not_fit(cluster):
    actions, _ = mismatched(cluster, lambda x: dist.send(x, 1), lambda x: dist.recv(x[:3], 0))
    assert list(actions.values()) == [
        "issued send of 16 bytes to 1",
        "issued recv of 12 bytes from 0",
    ]


def test_after_an_abort(cluster, tmp_path):
    def die(x):
        time.sleep(1)
        os.abort()

    actions, report = mismatched(cluster, dist.all_reduce, die)
    assert actions["rank 1"] == "was outside any collective"
    assert "Rank 1 was killed by signal 6" in report.findings[0].message
    loaded = sv.load(report.save(tmp_path / "mismatched.shardviz"))
    assert "outside any collective" in loaded._repr_html_()


def test_a_send_shorter_than_its_receive(cluster):
    actions, _ = mismatched(cluster, lambda x: dist.send(x[:3], 1), lambda x: dist.recv(x, 0))
    assert actions == {
        "rank 0": "issued send of 12 bytes to 1",
        "rank 1": "issued recv of 16 bytes from 0",
    }


def test_groups_that_only_their_members_create(cluster):
    actions, report = mismatched(
        cluster, lambda x: dist.new_group([0]), lambda x: dist.new_group([1])
    )
    assert list(actions.values()) == ["called new_group of rank 0", "called new_group of rank 1"]
    assert "Every rank must create every group" in report.findings[0].message


def test_fsdp_units_of_equal_size_in_another_order(cluster):
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.text, self.image = (fully_shard(nn.Linear(4, 4, bias=False)) for _ in range(2))

        def forward(self, x):
            if dist.get_rank():
                return self.image(x)
            return self.text(x)

    parting = sv.programs.trace(lambda: fully_shard(Either())(torch.ones(4)), ranks=cluster).parting
    assert [did.partition(" for ")[2].split()[0] for did in parting["did"]] == [
        "text.weight",
        "image.weight",
    ]
    assert list(parting["code"]) == ["return self.text(x)", "return self.image(x)"]


def test_pieces_that_are_not_the_declared_shards(cluster):
    def declared(widths):
        piece, mesh = torch.ones(3, widths[dist.get_rank()]), init_device_mesh("cpu", (2,))
        return DTensor.from_local(piece, mesh, [Shard(1)], shape=(3, 5), stride=(5, 1))

    def codes(widths):
        return [one.code for one in sv.axes.tiles(declared(widths)).findings]

    assert not sv.programs.trace(declared, [3, 2], ranks=cluster).findings
    assert list(sv.programs.trace(declared, [2, 3], ranks=cluster).parting["did"]) == [
        "passed [3, 2] as its shard of [3, 5], which is [3, 3]",
        "passed [3, 3] as its shard of [3, 5], which is [3, 2]",
    ]
    is_wrong = ["wrong-local-shape" in one for one in cluster.run(codes, [3, 1])]
    assert is_wrong == [False, True]
