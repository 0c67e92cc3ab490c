"""Running GIL-free kernels on as many threads as torch is allowed."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

# Below this many items, waking a thread costs more than it saves.
LEAST_SPAN = 1 << 16


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="shardviz")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads


def spans(count: int, *, least: int = LEAST_SPAN) -> list[tuple[int, int]]:
    """Split `range(count)` into one (start, stop) per thread, each at least `least` long.

    >>> spans(10)
    [(0, 10)]
    """
    parts = max(1, min(torch.get_num_threads(), count // least))
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[function(item) for item in items]`, side by side. Calls must not be nested."""
    work = list(items)
    if len(work) < 2 or torch.get_num_threads() == 1:
        return [function(item) for item in work]
    others = [_pool().submit(function, item) for item in work[1:]]
    try:
        first = function(work[0])
    finally:
        wait(others)  # they write into the caller's arrays
    return [first, *(future.result() for future in others)]
