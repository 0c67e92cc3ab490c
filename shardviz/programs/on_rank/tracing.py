"""What each rank runs. Torch's heavier parts are imported here, and not in the notebook."""

from __future__ import annotations

import contextlib
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from shardviz.errors import InputError
from shardviz.programs.torch import journal
from shardviz.programs.torch.journal import AssumedEntry, EndEntry

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_posted: list[str] = []  # this rank's keys in the store, kept until every rank is done with them


def prepare(in_job: bool, *, group: ProcessGroup) -> tuple[int, str]:
    """This rank's number in the whole world, and the path of its journal."""
    import torch.distributed as dist

    with _uninterrupted(), contextlib.nullcontext() if in_job else _world_hidden():
        importlib.import_module("shardviz.programs.on_rank.recorder")
    return dist.get_rank(), journal.create()


@contextlib.contextmanager
def _world_hidden() -> Iterator[None]:
    """Some of torch's modules keep the group that they are imported in, as a default argument.

    Its sockets would then never close, and ranks that wait on them would have to be killed.
    """
    import torch.distributed as dist

    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold an interrupt back, since torch cannot be imported again after half an import."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def record(
    path: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    name: str,
    fake_size: int | None,
    allocate: bool,
    *,
    group: ProcessGroup,
) -> None:
    """Run `fn` into the journal: in the real world, or as rank 0 of a fake one."""
    import torch.distributed as dist

    from shardviz.programs.on_rank.call_check import CallCheck
    from shardviz.programs.on_rank.fake_world import fake_world
    from shardviz.programs.on_rank.recorder import OpRecorder
    from shardviz.programs.torch import stack

    call_check = None if fake_size else CallCheck(name)
    with contextlib.closing(journal.Journal(path)) as log, contextlib.ExitStack() as world:
        recorder = OpRecorder(log, call_check, with_ops=group.rank() == 0)
        del group  # a traceback that held it would keep its sockets open, and other ranks waiting

        def on_assumed() -> None:
            log.write(AssumedEntry(stack.read(recorder.modules).site.place))

        if fake_size:
            world.enter_context(fake_world(fake_size, on_assumed, allocate=allocate))
        try:
            with recorder.recording():
                stack.call(fn, args)
            if not dist.is_initialized():
                raise InputError(
                    "The function destroyed the default process group, which is the cluster's. "
                    "Leave out destroy_process_group, and init_process_group too."
                )
        except Exception as error:
            if call_check and call_check.has_failed:
                log.write(EndEntry("mismatch"))
            else:
                log.write(EndEntry("uneven" if error is recorder.uneven_error else "raised"))
            raise
        else:
            log.write(EndEntry("returned"), flush=True)
            if call_check:
                call_check.check_end(recorder.calls_made)
        finally:
            _posted[:] = call_check.keys if call_check else []


def collect(path: str, *, group: ProcessGroup) -> list[Any]:
    """This rank's entries. Nothing of the trace is left behind."""
    while _posted:  # none on a rank that was just replaced, which so loads nothing
        from shardviz.programs.torch import internals

        internals.store().delete_key(_posted.pop())
    return journal.take(path)
