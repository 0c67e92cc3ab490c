"""Starting ranks, calling them, and getting them back after a fault.

Memory is that of every process started for the ranks, shared pages counted once (PSS).
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import cloudpickle
import psutil

import shardviz as sv
from tests.benchmarks.harness import Figure, best_time, case, copy_time, memory_held, peak_memory

MB = 10**6

# As from a notebook: otherwise every rank would import this file and the harness.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def ranks_memory():
    own = psutil.Process().memory_full_info()
    return memory_held() - getattr(own, "pss", own.uss)


def python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def fill_caches():
    """Bytecode and compiled kernels, as after a first use."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    python("import shardviz; shardviz.Cluster(1).close()")


def first_all_reduce(rank=None, store=None):
    """Stands alone, since an ipyparallel engine gets nothing of this module."""
    import torch
    import torch.distributed as dist

    if store is not None:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=8)
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return int(total)


def measure_start(start):
    """Seconds to the first all-reduce, the memory held then, and seconds for an empty call."""
    began = time.perf_counter()
    with start() as (totals, empty_call):
        seconds = time.perf_counter() - began
        assert totals == [sum(range(8))] * 8
        memory = ranks_memory()
        calls = sorted(best_time(empty_call, 1) for _ in range(501))
        return seconds, memory, calls[len(calls) // 2]


@contextmanager
def our_ranks():
    with sv.Cluster(8) as cluster:
        yield cluster.run(first_all_reduce), lambda: cluster.run(int)


@contextmanager
def their_ranks():
    import ipyparallel

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(IPYTHONDIR=folder, GLOO_SOCKET_IFNAME="lo")
        with ipyparallel.Cluster(n=8, log_level=40, controller_ip="127.0.0.1") as client:
            joining = [client[r].apply(first_all_reduce, r, f"{folder}/store") for r in range(8)]
            yield [one.get() for one in joining], lambda: client[:].apply_sync(int)


@case(scales=False)
def start(scale):
    import ipyparallel  # noqa: F401 - its import is not part of its time

    fill_caches()
    import_torch = best_time(lambda: python("import os, torch; os._exit(0)"), 3)
    theirs = measure_start(their_ranks)
    seconds, memory, call = measure_start(our_ranks)
    name = "8 ranks, to the first all-reduce"
    yield Figure(name, seconds, "s", "ipyparallel", theirs[0], at_least=5)
    yield Figure("the same", seconds, "s", "import torch", import_torch, at_least=1 / 2.5)
    yield Figure("8 more ranks, from the same template", measure_start(our_ranks)[0])
    yield Figure("memory of 8 ranks", memory, "B", "ipyparallel", theirs[1], at_least=3)
    yield Figure(
        "an empty call on 8 ranks, median", call, "s", "ipyparallel", theirs[2], under=1e-3
    )


@case(scales=False)
def memory_after_analyses(scale):
    fill_caches()
    with sv.Cluster(8) as cluster:
        sv.buckets.analyze(sv.datasets.click_log(), sv.datasets.click_tables(), ranks=cluster)
        sv.splits.analyze(sv.datasets.community_graph()[0], ranks=cluster)
        sv.axes.reshard_plan((256, 256), ("x", None), (None, "x"), mesh={"x": 8}).run(ranks=cluster)
        yield Figure(
            "memory of 8 ranks after the three analyses", ranks_memory(), "B", under=650 * MB
        )


def run_kernels():
    import torch

    ids = torch.arange(1000)
    layout = sv.buckets.Layout([sv.buckets.Table("item", rows=1000)], world_size=64)
    bucketized = sv.buckets.bucketize(torch.ones_like(ids), ids, layout)
    return len(bucketized.ids), sum(map(len, sv.splits.split_nodes(ids)))


@case(scales=False)
def many_ranks(scale):
    fill_caches()
    began = time.perf_counter()
    with sv.Cluster(64) as cluster:
        assert cluster.run(first_all_reduce) == [sum(range(64))] * 64
        yield Figure("64 ranks, to the first all-reduce", time.perf_counter() - began)
        assert cluster.run(run_kernels) == [(1000, 1000)] * 64
        yield Figure(
            "memory of 64 ranks that have run kernels", ranks_memory(), "B", under=1000 * MB
        )


@case()
def large_tensor(scale):
    import torch

    tensor = torch.ones(int(400 * MB * scale), dtype=torch.uint8)
    with sv.Cluster(1) as cluster:
        with peak_memory() as peak:
            assert cluster.run(len, tensor) == [len(tensor)]
        seconds = best_time(lambda: cluster.run(len, tensor))
    copy = copy_time(tensor.nbytes)
    yield Figure(
        "sending a rank a 400 MB tensor", seconds, copy_seconds=copy, peak_bytes=peak.bytes
    )


def fault_in_all_reduce(fault, clock):
    """Rank 3 notes the time and does `fault`, while the others wait for it."""
    if os.environ["RANK"] == "3":
        time.sleep(0.2)
        Path(clock).write_text(str(time.monotonic()))
        fault()
    first_all_reduce()


@case(scales=False)
def faults(scale):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    notebook = os.getpid()
    kinds = {
        "a rank raises": lambda: 1 / 0,
        "a rank is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "the stop button": lambda: [os.kill(notebook, signal.SIGINT), wait_in_gloo()],
    }
    with sv.Cluster(8) as cluster, tempfile.NamedTemporaryFile("r") as clock:
        for name, fault in kinds.items():
            with suppress(sv.RankError, KeyboardInterrupt):
                cluster.run(fault_in_all_reduce, fault, clock.name)
                raise AssertionError(f"{name}, and the call went on")
            seconds = time.monotonic() - float(Path(clock.name).read_text())
            yield Figure(f"{name}: until the cell ends", seconds, under=2)


def wait_in_gloo():
    """Wait inside gloo, where no signal is seen, for a message that nobody sends."""
    import torch

    torch.distributed.recv(torch.zeros(1), 0)


@case(scales=False)
def killed_kernel(scale):
    from tests.runtime.helpers import descendants, eventually, running

    code = (
        "import shardviz, time; c = shardviz.Cluster(8); print(flush=True); c.run(time.sleep, 99)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as kernel:
        kernel.stdout.readline()
        family = descendants(kernel.pid)
        kernel.kill()
        began = time.perf_counter()
    eventually(lambda: not running(family))
    assert len(family) >= 8
    yield Figure("the kernel is killed: until all has ended", time.perf_counter() - began, under=5)
