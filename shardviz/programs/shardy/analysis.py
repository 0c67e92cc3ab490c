"""`from_jax` and `from_mlir`."""

import math
import threading
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from shardviz.axes.notation.forms import as_mesh
from shardviz.errors import InputError
from shardviz.programs.records import Parameter, Program
from shardviz.programs.report import ProgramReport
from shardviz.programs.shardy import internals
from shardviz.programs.shardy.child import Child, Crash
from shardviz.programs.shardy.compiled import beside, compiled_collectives
from shardviz.programs.shardy.findings import caveat, findings_of, xla_finding
from shardviz.programs.shardy.lowering import as_platform, copied, jax_mesh, lowered_text
from shardviz.programs.shardy.module import Module, read_module
from shardviz.programs.shardy.reshards import Settlement
from shardviz.programs.shardy.sites import Sources
from shardviz.programs.shardy.snapshot import Snapshot
from shardviz.programs.shardy.tensors import Tensors
from shardviz.programs.shardy.walk import Walk
from shardviz.report import Invocation, Origin, PathLike

_kept: list[Child] = []  # The process that ran the passes last time, since JAX loads slowly.
_one_at_a_time = threading.Lock()


def from_jax(
    jitted: Any,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    mesh: Any = None,
    platform: str | None = None,
    compiled: bool = False,
    timeout: float | None = 600,
) -> ProgramReport:
    """The collectives of a JAX function, each with its cost and its line. Nothing is run.

    >>> import jax
    >>> mesh = jax.sharding.AbstractMesh((256,), ("model",))
    >>> def split(*spec):
    ...     sharding = jax.NamedSharding(mesh, jax.P(*spec))
    ...     return jax.ShapeDtypeStruct((512, 512), "float32", sharding=sharding)
    >>> layer = jax.jit(lambda x, w: x @ w)
    >>> report = sv.programs.from_jax(layer, split(None, "model"), split("model", None))
    >>> report.collectives[["kind", "moved_bytes", "cause"]]
             kind  moved_bytes                      cause
    0  all_reduce    534773760  dot_general, partial sums

    `args` and `kwargs` are the function's: arrays or `jax.ShapeDtypeStruct`s. `mesh` (JAX's, or a
    dict) need not exist; by default it is the arguments', or the current one. Arguments from
    another mesh keep their specs. `platform` is "cpu", "cuda", "rocm" or "tpu", by default JAX's
    own. `compiled=True` also asks XLA's CPU compiler, and lists its collectives in
    `report.compiled`. `timeout` is in seconds, for each of jaxlib's steps.
    """
    internals.require_jax()
    _check_options(compiled, timeout)
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs is a dict of the function's keyword arguments, not {kwargs!r}.")
    args, kwargs = copied((args, kwargs))
    target, on = as_platform(platform), jax_mesh(mesh, (args, kwargs))
    asked = None if on is None else as_mesh(on.abstract_mesh)
    with _one_at_a_time:
        _passes()  # It loads while JAX lowers.
    lower = cache(partial(lowered_text, jitted, args, kwargs or {}, on))
    module = Module(lower(target), mesh=asked, platform=target)
    program = _program(module, lower("cpu") if compiled else None, timeout)
    if mesh is not None and asked is not None and program.mesh != asked.shape:
        raise InputError(
            f"mesh= is {asked.shape}, but the function names the mesh {program.mesh} in its own "
            "shardings. Make those on the new mesh too."
        )
    options = {"mesh": mesh, "platform": platform, "compiled": compiled, "timeout": timeout}
    source = Invocation(
        _from_jax_again, {"jitted": jitted, "args": args, "kwargs": kwargs, **options}
    )
    return _report(program, source)


def from_mlir(
    text_or_path: str | bytes | PathLike,
    *,
    function: str | None = None,
    compiled: bool = False,
    timeout: float | None = 600,
) -> ProgramReport:
    """The collectives of a StableHLO module with Shardy's annotations.

    >>> report = sv.programs.from_mlir('''
    ... sdy.mesh @mesh = <["x"=4]>
    ... func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    ...     -> tensor<8xf32> {
    ...   %b = sdy.sharding_constraint %a <@mesh, [{}]> : tensor<8xf32>
    ...   return %b : tensor<8xf32>
    ... }''')
    >>> report.collectives[["kind", "moved_bytes", "line"]]
             kind  moved_bytes  line
    0  all_gather           96     5

    The module is text or MLIR bytecode, or a file of either. `lowered.as_text(debug_info=True)`
    keeps JAX's source lines. `function` names the one to analyse, if it is not `main` or the only
    one. `compiled` and `timeout` are as in `from_jax`.
    """
    internals.require_jax()
    _check_options(compiled, timeout)
    if not isinstance(function, str | None):
        raise InputError(f"function is the name of one in the module, not {function!r}.")
    module = read_module(text_or_path)._replace(function=function)
    program = _program(module, module.text if compiled else None, timeout)
    options = {"function": function, "compiled": compiled, "timeout": timeout}
    return _report(program, Invocation(from_mlir, {"text_or_path": text_or_path, **options}))


def _from_jax_again(jitted: Any, args: tuple[Any, ...], **options: Any) -> ProgramReport:
    return from_jax(jitted, *args, **options)


def _check_options(compiled: object, timeout: object) -> None:
    if not isinstance(compiled, bool):
        raise InputError(f"compiled is True or False, not {compiled!r}.")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 10**6):
        raise InputError(f"timeout is over 0 and up to 10^6 seconds, or None; not {timeout!r}.")


def _passes() -> Child:
    if not (_kept and _kept[0].usable):
        if _kept:
            _kept.pop().close()
        _kept.append(Child("shardviz.programs.shardy.passes"))
    return _kept[0]


def _snapshot(module: Module, timeout: float | None) -> Snapshot:
    def attempt(wary: bool) -> Snapshot:
        return _passes().call("snapshot", module.text, module.function, wary, timeout=timeout)

    with _one_at_a_time:
        try:
            return attempt(wary=False)
        except Crash:
            if isinstance(module.text, str) and "stablehlo.reshape" not in module.text:
                raise
        return attempt(wary=True)


def _program(module: Module, for_host: str | bytes | None, timeout: float | None) -> Program:
    """`for_host` is the module to compile, if that was asked for."""
    text, name, _, fallback, platform = module
    snapshot = _snapshot(module, timeout)
    tensors, sources = Tensors(snapshot, fallback), Sources(name, text)
    walk, settlement = Walk(snapshot, tensors, sources), Settlement(snapshot, tensors)
    try:
        walk.run()
    except RecursionError:
        raise InputError(
            "The module's calls are recursive, or nested hundreds deep. Use a loop instead."
        ) from None
    ledger = walk.ledger
    placed = list(ledger.collectives(settlement))
    collectives = [one for one, _ in placed]
    tables = {}
    if for_host is not None:
        if snapshot.entry != "main":
            raise InputError(
                f"XLA compiles only @main. Rename @{snapshot.entry} for compiled=True."
            )
        theirs = compiled_collectives(for_host, tensors.mesh, sources, timeout)
        tables["compiled"] = beside(collectives, theirs)
    has_lines = any(op.where.file not in ("", name) for op in ledger.ops) or platform is not None
    return Program(
        framework="jax",
        mesh=tensors.mesh.shape,
        collectives=collectives,
        ops=ledger.ops,
        edges=list(ledger.edges()),
        parameters=[
            Parameter(
                name=op.where.argument,
                shape=op.shape,
                dtype=op.dtype,
                sharding=op.sharding,
                bytes=op.bytes,
                tile_bytes=op.tile_bytes,
            )
            for op in ledger.ops[: len(snapshot.argument_names)]
        ],
        round_trips=[settlement.round_trip(way) for way in ledger.round_trips],
        uneven_splits=ledger.uneven_splits,
        findings=[
            *findings_of(placed, walk.supplied, has_lines),
            xla_finding(platform, tables.get("compiled"), collectives),
        ],
        caveat=caveat(platform),
        facts={"platform": platform, "jaxlib": internals.jaxlib_version()},
        tables=tables,
    )


def _report(program: Program, source: Invocation) -> ProgramReport:
    origin = Origin(measured=False, ranks=math.prod(program.mesh.values()))
    return ProgramReport._of(program, origin, source)
