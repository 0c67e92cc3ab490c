"""`trace`: run PyTorch code on ranks, and report its collectives."""

import contextlib
import dataclasses
import inspect
import numbers
import os
from collections.abc import Callable
from typing import Any

from shardviz.errors import InputError, RankError
from shardviz.programs.lines import label
from shardviz.programs.pytorch import on_rank
from shardviz.programs.pytorch.entries import ending
from shardviz.programs.pytorch.merging import Merger
from shardviz.programs.pytorch.parting import Journals, first_parting
from shardviz.programs.records import Program
from shardviz.programs.report import ProgramReport
from shardviz.report import Finding, Invocation, Origin
from shardviz.runtime import Cluster, PerRank, Ranks, Team, team_for

MOST_RANKS = 2**17
_NO_VALUES = (
    "In a computed world, tensors have no values. If the code needs them, pass allocate=True, "
    "or trace it on real ranks."
)


def trace(
    fn: Callable[..., Any],
    *args: Any,
    ranks: Ranks = None,
    world_size: int | None = None,
    allocate: bool = False,
) -> ProgramReport:
    """Run `fn(*args)` on every rank, and report each collective with its line and its cost.

    >>> import torch
    >>> from torch.distributed.device_mesh import init_device_mesh
    >>> from torch.distributed.tensor import Shard, ones
    >>> def step():
    ...     mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",))
    ...     x = ones(8, 100, device_mesh=mesh, placements=[Shard(1)])
    ...     return torch.cumsum(x, dim=1)
    >>> report = sv.programs.trace(step, ranks=4)
    >>> report.collectives[["kind", "moved_bytes", "line", "implicit"]]
             kind  moved_bytes  line  implicit
    0  all_gather         9600     4      True

    `fn` finds the default process group ready, and builds its own mesh and model. With a
    `world_size` other than the number of `ranks`, it runs once, as rank 0 of that world, on tensors
    that take no memory unless you `allocate` them. If ranks issue different collectives, the report
    shows where they part.
    """
    team = team_for(ranks)
    with team.checking():
        _check_call(fn, args)
        _check_world_size(world_size)
        if not isinstance(allocate, bool):
            raise InputError(f"allocate is True or False, not {allocate!r}.")
    source = Invocation(
        _again,
        {"fn": fn, "args": args, "ranks": ranks, "world_size": world_size, "allocate": allocate},
    )
    if world_size is None or (ranks is not None and world_size == team.size):
        return ProgramReport._of(_traced(team, fn, args), team.origin, source)
    with Cluster(1) as alone:  # a process of its own, since it gives up its real group
        try:
            program = _traced(team_for(alone), fn, args, int(world_size), allocate)
        except RankError as error:
            if not allocate:
                error.args = (f"{error}\n\n{_NO_VALUES}",)
            raise
    return ProgramReport._of(program, Origin(False, int(world_size)), source)


def _again(fn: Callable[..., Any], args: tuple[Any, ...], **options: Any) -> ProgramReport:
    return trace(fn, *args, **options)


def _check_call(fn: Any, args: tuple[Any, ...]) -> None:
    if not callable(fn):
        raise InputError(
            f"trace needs a function, not a {type(fn).__name__}. Pass it uncalled: trace(step)."
        )
    is_lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(test(fn) for test in is_lazy):
        raise InputError("Calling a generator or a coroutine runs nothing. Pass a plain function.")
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*args)
    except ValueError:  # it has no signature to check
        return
    except TypeError as error:
        raise InputError(
            f"The function cannot be called with {len(args)} arguments: {error}. Give them after "
            "it, and the ranks by name: trace(step, batch, ranks=4)."
        ) from None


def _check_world_size(size: Any) -> None:
    is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    if size is not None and not (is_whole and 1 <= size <= MOST_RANKS):
        raise InputError(f"world_size={size!r} is not a whole number from 1 to {MOST_RANKS:,}.")


def _traced(
    team: Team, fn: Any, args: tuple[Any, ...], fake_size: int | None = None, allocate: bool = True
) -> Program:
    prepared = team.run(on_rank.prepare, None, team.in_job, label="Loading DTensor")
    ranks, paths = zip(*prepared, strict=True)

    def collect() -> Journals:
        return dict(zip(ranks, team.run(on_rank.collect, paths, label="Collecting"), strict=True))

    try:
        name = os.path.basename(paths[0])  # no other trace has it
        team.run(on_rank.record, paths, fn, args, name, fake_size, allocate, label="Tracing")
    except BaseException as error:
        if team.in_job:  # the other ranks cannot be freed, or asked for their journals
            os.unlink(team.deal(PerRank(paths), lambda *_: None)[0])
            raise
        journals = None
        with contextlib.suppress(RankError, InputError):
            journals = collect()
        program = journals and isinstance(error, RankError) and _stopped(journals, error, fake_size)
        if not program:
            raise
        return program
    return Merger(collect(), fake_size).program()


def _stopped(journals: Journals, error: RankError, fake_size: int | None) -> Program | None:
    """The program as far as it got, if its sharding stopped it, and not some other mistake."""
    how = "" if error.rank is None else ending(journals[error.rank])
    if how == "raised":
        return None
    program, failure = Merger(journals, fake_size).program(), str(error).splitlines()[0]
    if how == "uneven":
        where = label(program.uneven_splits[-1].where)
        headline = f"The program stops at {where}: its heads do not divide the mesh"
        finding, tables = Finding("program-stopped", "error", failure), {}
    elif not fake_size and (parting := first_parting(journals, failure)):
        headline, finding, tables = parting.headline, parting.finding, {"parting": parting.table}
    else:
        return None
    findings = [finding, *program.findings]
    return dataclasses.replace(program, stopped=headline, findings=findings, tables=tables)
