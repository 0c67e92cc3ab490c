import gc
import importlib.util
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import shardviz as sv
from shardviz.runtime import capacity
from tests.runtime.helpers import descendants, eventually, rank_sum, running


def test_results_come_by_rank(cluster):
    assert cluster.run(lambda a, b: a + b * dist.get_rank(), 1, 10) == [1, 11, 21, 31]
    assert cluster.map(lambda item: (dist.get_rank(), item), "abcd") == list(enumerate("abcd"))
    assert cluster.run(rank_sum) == [6] * 4
    assert cluster.run(lambda: (os.environ["RANK"], os.environ["WORLD_SIZE"]))[2] == ("2", "4")
    assert (cluster.size, cluster.device, cluster.backend) == (4, "cpu", "gloo")


def test_ranks_draw_different_random_numbers(cluster):
    draws = cluster.run(lambda: (random.random(), np.random.rand(), torch.rand(1).double().item()))
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4, 4]


def test_ranks_share_the_cores(cluster):
    assert cluster.run(torch.get_num_threads) == [max(1, capacity.cores() // 4)] * 4


def test_ranks_follow_the_notebooks_folder_and_import_path(cluster, tmp_path, monkeypatch):
    (tmp_path / "made_after_the_start.py").write_text("def read(): return open('x.txt').read()")
    (tmp_path / "x.txt").write_text("here")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert cluster.run(importlib.import_module("made_after_the_start").read) == ["here"] * 4


def test_a_module_that_ranks_cannot_import_travels_by_value(cluster, tmp_path, monkeypatch):
    (tmp_path / "loose.py").write_text("def twice(x): return 2 * x")
    spec = importlib.util.spec_from_file_location("loose", tmp_path / "loose.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "loose", module)
    spec.loader.exec_module(module)
    assert cluster.run(module.twice, 4) == [8] * 4


def test_a_function_may_destroy_the_group(cluster):
    cluster.run(dist.destroy_process_group)
    assert cluster.run(rank_sum) == [6] * 4
    cluster.run(lambda: dist.get_rank() == 1 and dist.destroy_process_group())
    assert cluster.run(rank_sum) == [6] * 4


def test_restart_gives_fresh_ranks_without_a_complaint(cluster, capsys):
    before = cluster.run(os.getpid)
    cluster.send(x=1)
    cluster.restart()
    assert not running(before)
    assert cluster.run(rank_sum) == [6] * 4
    with pytest.raises(sv.InputError, match="Unknown variable on the ranks 'x'"):
        cluster.fetch("x")
    assert capsys.readouterr().err == ""


def test_closing_ends_the_ranks_and_what_they_started():
    with sv.Cluster(2) as cluster:
        ranks = cluster.run(os.getpid)
        children = cluster.run(lambda: subprocess.Popen(["sleep", "600"]).pid)
    assert not running(ranks)
    eventually(lambda: not running(children))
    cluster.close()
    with pytest.raises(sv.InputError, match="closed"):
        cluster.run(int)


def test_a_forgotten_cluster_is_closed():
    ranks = sv.Cluster(1).run(os.getpid)
    gc.collect()
    assert not running(ranks)


def test_ranks_listen_on_loopback_only(cluster):
    cluster.run(lambda: dist.barrier(dist.new_group()))
    processes = [psutil.Process(pid) for pid in cluster.run(os.getpid)]
    sockets = [s for process in processes for s in process.net_connections()]
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    assert sum(s.status == "LISTEN" for s in sockets) >= 5  # gloo on each rank, and the store
    assert cluster._coordinator.pool.listener.address[0] == "127.0.0.1"


def test_calls_from_threads_take_turns(cluster):
    def span(number):
        start = time.monotonic()
        time.sleep(0.01)
        return start, time.monotonic(), number + rank_sum()

    with ThreadPoolExecutor(4) as pool:
        answers = [ranks[0] for ranks in pool.map(lambda n: cluster.run(span, n), range(12))]
    assert [total for *_, total in answers] == [n + 6 for n in range(12)]
    times = [moment for start, end, _ in sorted(answers) for moment in (start, end)]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sv.Cluster(0), "ranks must be a whole number .*, not 0"),
        (lambda: sv.Cluster(2.5), "ranks must be a whole number .*, not 2.5"),
        (lambda: sv.Cluster(True), "ranks must be a whole number .*, not True"),
        (lambda: sv.Cluster("4"), "ranks must be a whole number .*, not '4'"),
        (lambda: sv.Cluster(10**9), "to 65,536, not 1000000000. Start a few ranks"),
        (
            lambda: sv.Cluster(60_000),
            r"60,000 ranks need about [\d,.]+ [GT]B of memory \(60,000 × ",
        ),
        (lambda: sv.Cluster(2, device="gpu"), "Unknown device 'gpu'"),
        (lambda: sv.Cluster(2, timeout=0), "timeout=0"),
        (lambda: sv.Cluster(2, timeout=float("nan")), "timeout=nan"),
        (lambda: sv.Cluster.listen(2, port=70_000), "port must be a whole number .*, not 70000"),
        (lambda: sv.Cluster.listen(2, host=""), "host=''"),
        (lambda: sv.Cluster.listen(12, per_machine=8), "12 % 8 = 4"),
    ],
)
def test_a_bad_cluster_is_refused_before_anything_starts(make, message):
    before = set(descendants())
    with pytest.raises(sv.InputError, match=message):
        make()
    assert set(descendants()) <= before


def test_a_bad_call_is_refused(cluster):
    lock = threading.Lock()
    for call, message in [
        (lambda: cluster.run(3), "3 is not a function"),
        (lambda: cluster.map(str, [1, 2]), "2 items for 4 ranks"),
        (lambda: cluster.map(str, itertools.count()), "iterator gave 5 items for 4 ranks"),
        (lambda: cluster.map(str, 4), "got 4 as items"),
        (lambda: cluster.run(lambda: lock), "cannot be sent.*lock"),
        (lambda: cluster.run(lambda: cluster.size), "a Cluster stays"),
        (lambda: cluster.map(str, [1, 2, lock, 4]), "Item 2 cannot be sent"),
        (lambda: cluster.send(x=sv.PerRank([1])), "'x' has 1 items for 4 ranks"),
        (lambda: cluster.command, "Local ranks need no command"),
    ]:
        with pytest.raises(sv.InputError, match=message):
            call()
    assert cluster.run(rank_sum) == [6] * 4


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": "2147483648",
            "memory.current": "2147483648",
            "memory.stat": "anon 5\ninactive_file 107374182",
            "cpu.max": "50000 100000",
        },
        {
            "memory/memory.limit_in_bytes": "2147483648",
            "memory/memory.usage_in_bytes": "2147483648",
            "memory/memory.stat": "total_inactive_file 107374182",
            "cpu/cpu.cfs_quota_us": "100000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
        },
        {  # a Slurm job, whose limits stand above the step that this process is in
            "own": "0::/slurm/job_7/step_0\n",
            "slurm/job_7/step_0/memory.max": "max\n",
            "slurm/job_7/step_0/cpu.max": "max 100000\n",
            "slurm/job_7/memory.max": "2147483648\n",
            "slurm/job_7/memory.current": "2147483648\n",
            "slurm/job_7/memory.stat": "active_file 7374182\ninactive_file 100000000\n",
            "slurm/job_7/cpu.max": "100000 100000\n",
        },
    ],
)
def test_a_containers_limits_count(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    monkeypatch.setattr(capacity, "_MEMBERSHIP", tmp_path / "own")
    assert capacity.cores() == 1
    with pytest.raises(sv.InputError, match=r"16 ranks need .* and 107 MB is free"):
        sv.Cluster(16)
