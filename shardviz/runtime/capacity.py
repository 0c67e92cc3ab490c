"""What this machine has room for, inside a container or a Slurm job too."""

import contextlib
import math
import os
from pathlib import Path

import psutil

from shardviz.errors import InputError
from shardviz.text import byte_size

_MB = 1 << 20
_TEMPLATE = 400 * _MB
_FORKED_RANK = 12 * _MB
_FRESH_RANK = 300 * _MB
_PAIR = 8 << 10  # gloo connects every rank to every other
_CUDA_RANK = 700 * _MB  # a CUDA context, on the GPU and about as much again on the host
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

# Controller, limit, use and the statistics' prefix, in version 2 and version 1 of control groups.
_MEMORY_FILES = [
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
_CPU_FILES = [("", "cpu.max"), ("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]


def cores() -> int:
    """The cores that this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = count or 1
    for controller, *names in _CPU_FILES:
        for group in _control_groups(controller):
            with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
                text = " ".join((group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def free_memory() -> int:
    """The bytes that new processes can have."""
    free = psutil.virtual_memory().available
    for controller, limit, used, prefix in _MEMORY_FILES:
        for group in _control_groups(controller):
            with contextlib.suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / used).read_text())
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = (counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                free = min(free, room + sum(map(int, cached)))
    return max(free, 0)


def _control_groups(controller: str) -> list[Path]:
    """This process's own and those above it. A container sees its own as the root."""
    own = Path()
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    return [_CGROUP / controller / group for group in (own, *own.parents)]


def check_memory(size: int, device: str, *, forked: bool, has_template: bool) -> None:
    """Refuse more local ranks than fit."""
    each = (_FORKED_RANK if forked else _FRESH_RANK) + size * _PAIR
    each += _CUDA_RANK if device == "cuda" else 0
    shared = 0 if has_template or not forked else _TEMPLATE
    needed, free = shared + size * each, free_memory()
    if needed > free:
        raise InputError(
            f"{size:,} ranks need about {byte_size(needed)} of memory ({size:,} × "
            f"{byte_size(each)} + {byte_size(shared)} shared), and {byte_size(free)} is free. "
            "Start fewer ranks; an analysis can still ask about a larger world with world_size=."
        )


def check_gpus(size: int) -> None:
    """Refuse CUDA ranks where there is no GPU, or too little of one to share."""
    import torch

    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "is a build without CUDA"
        raise InputError(
            f"device='cuda' was asked for, but torch {torch.__version__} {cause}. Use "
            "device='cpu', or Cluster.listen(..., device='cuda') to reach GPUs on other machines."
        )
    gpus = range(torch.cuda.device_count())
    sharing = math.ceil(size / len(gpus))
    room = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    if sharing * _CUDA_RANK > room:
        raise InputError(
            f"{size:,} ranks on {len(gpus)} GPUs need about {byte_size(sharing * _CUDA_RANK)} "
            f"on a GPU ({sharing} × {byte_size(_CUDA_RANK)}) that has {byte_size(room)}. "
            "Start fewer ranks."
        )


def allow_descriptors(count: int) -> None:
    """Raise this process's limit on open files, as far as the system allows."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
