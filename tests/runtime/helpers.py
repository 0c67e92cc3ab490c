"""What several of these tests run on ranks, or wait for."""

import contextlib
import os
import time

import psutil
import torch
import torch.distributed as dist


def rank_sum():
    """0 + 1 + ... over a real all-reduce."""
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return int(total)


def sum_after(fault, culprit):
    """One rank does `fault` while the others wait for it in an all-reduce."""
    if dist.get_rank() == culprit:
        fault()
    return rank_sum()


def fail():
    raise ValueError("a planted fault")


def die():
    os.kill(os.getpid(), 9)


def hang():
    time.sleep(3600)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def running(pids):
    """Those that still run. A zombie has ended, and only waits for a container's slow init."""
    alive = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.append(pid)
    return alive


def descendants(pid=None):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]
