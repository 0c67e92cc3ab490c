"""Failing on every rank at once, so that none is left waiting in a collective."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from shardviz.collectives.gather import all_gather, input_error
from shardviz.collectives.groups import Group, own_gpu, rank_and_size, wire_device
from shardviz.errors import InputError, RankError


@contextmanager
def together(group: Group = None, data: Any = None) -> Iterator[None]:
    """If the block raises on any rank, raise on all. The block itself must hold no collective.

    Bad input becomes one `InputError`, the same everywhere. Any other exception stays as it is on
    its own rank, and is a `RankError` on the rest. `data` is the input, whose GPU NCCL may need.
    """
    size = rank_and_size(group)[1]
    if size == 1:
        yield
        return
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    with own_gpu(group, data):
        device = wire_device(group)
        mine = torch.full((size,), failure is not None, dtype=torch.uint8, device=device)
        failed = torch.empty_like(mine)
        dist.all_to_all_single(failed, mine, group=group)  # one hop, unlike an all-reduce
        if any(failed.tolist()):
            _raise_everywhere(failure, group)


def _raise_everywhere(failure: Exception | None, group: Group) -> None:
    problem = crash = ""
    if isinstance(failure, InputError):
        problem = str(failure) or "Bad input."
    elif failure is not None:
        crash = "".join(traceback.format_exception(failure))
    problems, crashes = zip(*all_gather((problem, crash), group), strict=True)
    if failure is not None and crash:
        raise failure
    for rank, text in enumerate(crashes):
        if text:
            raise RankError(f"Rank {rank} raised:\n{text}", rank)
    raise input_error(problems) from None
