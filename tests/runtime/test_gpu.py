"""`device="cuda"`. Only the refusals run without a GPU."""

import os
import subprocess
import sys

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

import shardviz as sv
from shardviz.collectives import groups
from shardviz.runtime.driver.coordinator import choose_backend
from shardviz.runtime.worker import process_group
from tests.runtime.helpers import die, fail, hang


def test_cuda_without_a_gpu_is_refused():
    code = "import shardviz; shardviz.Cluster(2, device='cuda')"
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "InputError: device='cuda' was asked for, but torch" in done.stderr


@pytest.mark.parametrize(
    ("device", "uuids", "backend"),
    [("cuda", "ab", "nccl"), ("cuda", "a", "nccl"), ("cuda", "aba", "gloo"), ("cpu", "a", "gloo")],
)
def test_nccl_needs_a_gpu_for_each_rank(device, uuids, backend):
    assert choose_backend(device, list(uuids)) == backend


def test_a_groups_bound_gpu_is_the_ranks_device(cluster):
    def bound():
        group = dist.new_group()
        group.bound_device_id = torch.device("cuda", 3)
        return str(groups.group_device(group)), str(groups.wire_device(group, torch.device("cuda")))

    assert cluster.run(bound) == [("cuda:3", "cuda:3")] * 4
    cluster.restart()


def test_the_inputs_gpu_is_found_in_its_containers():
    with FakeTensorMode():
        here, there = torch.empty(2), torch.empty(2, device="cuda:5")
    for value in (there, (here, [there]), {"a": "b.csv", "c": {"d": (here, there)}}):
        assert groups.gpu_holding(value) == torch.device("cuda:5")
    assert groups.gpu_holding([here, None, pd.DataFrame({"edge_stores": [1]}), "text"]) is None


def pose_as_own_machine():
    """NCCL then accepts several ranks on one GPU, and joins them through sockets."""
    os.environ.update(NCCL_HOSTID=f"host{dist.get_rank()}", NCCL_IB_DISABLE="1")
    process_group.leave()  # the next call forms a new group


@pytest.fixture(scope="module")
def _one_gpu():
    """Four ranks on one GPU, started by a process that has used CUDA itself."""
    torch.ones(1, device="cuda")
    with pytest.MonkeyPatch.context() as patch:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        patch.setenv("CUDA_VISIBLE_DEVICES", first)
        cluster = sv.Cluster(4, device="cuda")
    with cluster:
        yield cluster


@pytest.fixture(params=["gloo", "nccl"])
def gpus(request, _one_gpu):
    _one_gpu.timeout = 200
    _one_gpu.restart()
    if request.param == "nccl":
        _one_gpu.run(pose_as_own_machine)
    _one_gpu.run(int)
    assert _one_gpu.backend == request.param
    return _one_gpu


def sum_on_gpu(fault=int):
    if dist.get_rank() == 2:
        fault()
    total = torch.tensor([dist.get_rank()], device="cuda")
    dist.all_reduce(total)
    return int(total)


@pytest.mark.gpu
def test_collectives_keep_tensors_on_the_gpu(gpus):
    def work():
        mine = torch.full((dist.get_rank() + 1,), 2, dtype=torch.int16, device="cuda")
        results = [
            *sv.collectives.all_gather(mine),
            sv.collectives.broadcast(mine, src=1),
            sv.collectives.all_reduce(mine[:1], "product"),
        ]
        return [(one.is_cuda, one.tolist()) for one in results], sv.collectives.all_gather("é")

    values = [[2], [2] * 2, [2] * 3, [2] * 4, [2] * 2, [16]]
    assert gpus.run(work) == [([(True, value) for value in values], ["é"] * 4)] * 4


@pytest.mark.gpu
def test_a_cuda_tensor_arrives_on_the_ranks_gpu_and_returns_to_the_cpu(gpus):
    back = gpus.run(lambda tensor: (tensor.is_cuda, tensor + 1), torch.ones(3, device="cuda"))
    assert [(on_gpu, t.is_cuda, t.tolist()) for on_gpu, t in back] == [(True, False, [2] * 3)] * 4


@pytest.mark.gpu
def test_analyses_run_on_the_gpu_and_give_the_cpus_numbers(gpus, cluster):
    log, tables = sv.datasets.click_log(20_000), sv.datasets.click_tables()
    edges, _ = sv.datasets.community_graph()
    move = sv.axes.reshard_plan((64, 64), ("x", None), (None, "x"), mesh={"x": 4})
    for analyze, frame in [
        (lambda ranks: sv.buckets.analyze(log, tables, ranks=ranks), "loads"),
        (lambda ranks: sv.splits.analyze(edges, ranks=ranks), "counts"),
        (lambda ranks: move.run(ranks=ranks), "traffic"),
    ]:
        gpus.run(torch.cuda.reset_peak_memory_stats)
        report = analyze(gpus)
        assert (report.origin.backend, report.origin.device) == (gpus.backend, "cuda")
        assert all(
            gpus.run(lambda: torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated())
        )
        pd.testing.assert_frame_equal(getattr(report, frame), getattr(analyze(cluster), frame))


@pytest.mark.gpu
def test_status_shows_the_gpus(gpus):
    assert gpus.run(sum_on_gpu) == [6] * 4
    status = gpus.status()
    assert set(status.ranks["device"]) == {"cuda:0"} and (status.ranks["gpu_memory"] > 0).all()
    assert ("gpus-shared" in [one.code for one in status.findings]) == (gpus.backend == "gloo")


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [fail, die, hang])
def test_a_fault_in_a_cuda_collective_is_survived(gpus, fault):
    gpus.run(sum_on_gpu)
    gpus.timeout = 5 if fault is hang else 200
    with pytest.raises(sv.RankError, match="Rank 2"):
        gpus.run(sum_on_gpu, fault)
    gpus.timeout = 200
    assert gpus.run(sum_on_gpu) == [6] * 4
