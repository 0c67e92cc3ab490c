"""The dispatch mode that writes every op and collective of one rank in its journal."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_pre_hook

from shardviz.programs.pytorch import calls, internals, stack
from shardviz.programs.pytorch.agreement import Agreement
from shardviz.programs.pytorch.entries import Facts, Issued, Ran, Uneven
from shardviz.programs.pytorch.flow import Flow, Reshard
from shardviz.programs.pytorch.journal import Journal
from shardviz.programs.pytorch.meshes import Meshes
from shardviz.programs.pytorch.modules import Modules
from shardviz.programs.pytorch.tensors import facts_of, tensors_in, uneven_heads

_NOT_OPS = ("prim", "profiler", *calls.NAMESPACES)  # but for collectives: waits and wrappers


@dataclass
class _Running:
    """An op that the user's code or the autograd engine called."""

    number: int
    name: str
    inputs: list[torch.Tensor]
    is_distributed: bool
    communicates: bool = False


class Recorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, journal: Journal, agreement: Agreement | None, *, with_ops: bool) -> None:
        super().__init__()
        self.modules = Modules(journal.write)
        self.uneven_error: BaseException | None = None
        self._journal, self._agreement, self._with_ops = journal, agreement, with_ops
        self._flow = Flow()
        self._numbers = itertools.count()
        self._running: _Running | None = None
        self._meshes = Meshes(journal.write)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        internals.clear_sharding_cache()  # it may hold meshes whose groups are gone
        with (
            register_module_forward_pre_hook(self._before_module),
            internals.marking_autograd_nodes(lambda: stack.mark_here(self.modules)),
            self._meshes.watching(),
            warnings.catch_warnings(),
            self,
        ):
            warnings.filterwarnings("ignore", ".* when there are global hooks on modules")
            yield

    def _before_module(self, module: torch.nn.Module, _: Any) -> None:
        self.modules.meet(module)
        if not internals.in_backward():  # where a checkpointed module is called by torch
            self.modules.called_at[id(module)] = stack.read(self.modules).site.place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):  # such as `cond`, which takes functions
            return func(*args, **kwargs)
        is_wrapped = any(not issubclass(one, internals.FakeTensor) for one in types)
        kind = calls.kind_of(func)
        if self._running is None and (kind or func.namespace not in _NOT_OPS):
            return self._run(func, kind, is_wrapped, args, kwargs)
        if is_wrapped:
            return NotImplemented  # DTensor goes first, and this mode then sees what it does
        if self._running is not None and (kind or func.is_view):
            # An operand that is only cut into shards is redistributed by views alone.
            context = stack.read(self.modules)
            reshard = self._reshard(context)
            if kind:
                self._issue(kind, internals.named_arguments(func, args, kwargs), context, reshard)
        return func(*args, **kwargs)

    def _run(self, func: Any, kind: str | None, is_wrapped: bool, args: Any, kwargs: Any) -> Any:
        context, name = stack.read(self.modules), str(func.overloadpacket)
        inputs = list(tensors_in([*args, *kwargs.values()]))
        distributed = [one for one in inputs if isinstance(one, DTensor)]
        self._meet(distributed, context)
        reshard = self._reshard(context)
        if uneven := uneven_heads(name, args):
            self._journal.write(Uneven(context.site.place, *uneven))
        running = self._running = _Running(next(self._numbers), name, inputs, bool(distributed))
        try:
            if kind and not is_wrapped:
                self._issue(kind, internals.named_arguments(func, args, kwargs), context, reshard)
            with self if is_wrapped else contextlib.nullcontext():
                result = func(*args, **kwargs)
        except Exception as error:
            self.uneven_error = error if uneven else None
            raise
        finally:
            self._running = None
        if running.communicates or not func.is_view:
            # An op that returns no tensor fills in `out`, or else its first argument.
            made = list(tensors_in([result, kwargs.get("out")])) or list(tensors_in(args[:1]))
            self._note(running, kind or name, made, context, reshard)
        return result

    def _note(
        self,
        running: _Running,
        name: str,
        made: list[torch.Tensor],
        context: stack.Context,
        reshard: Reshard | None,
    ) -> None:
        if self._with_ops and context.site.phase != "setup":
            result = facts_of(made[0]) if made else Facts()
            inputs = self._flow.inputs(running.inputs)
            self._journal.write(Ran(running.number, name, context.site, result, inputs))
        self._flow.used(running.inputs)
        self._flow.made(made, running.number, reshard)

    def _meet(self, tensors: list[DTensor], context: stack.Context) -> None:
        is_bare = context.site.phase == "forward" and not context.site.module
        for tensor in tensors:
            self._meshes.meet(tensor.device_mesh)
            if is_bare and tensor.requires_grad and tensor.is_leaf:
                self.modules.hold(f"DTensor{list(tensor.shape)}", tensor)

    def _reshard(self, context: stack.Context) -> Reshard | None:
        if "reshard" not in context.frames:
            return None
        reshard, is_new = self._flow.reshard_in(context.frames["reshard"], context.site.place)
        if is_new and reshard.undoes and context.site.phase == "forward":
            self._journal.write(reshard.undoes)
        return reshard

    def _issue(
        self, kind: str, arguments: dict[str, Any], context: stack.Context, reshard: Reshard | None
    ) -> None:
        running = self._running
        assert running is not None
        running.communicates = True
        cause, implicit = _cause(running, context)
        for call in calls.calls_of(kind, arguments):
            operand = running.inputs[0] if running.is_distributed else call.tensor
            tensor = Facts() if operand is None else facts_of(operand)
            entry = Issued(
                call.kind,
                call.channel,
                call.signature,
                call.group_bytes,
                call.group.size(),
                (self._meshes.axis_of(call.group, _mesh_at_work(running, context, reshard)),),
                context.site,
                running.number,
                cause,
                implicit,
                reshard.tensor if reshard else tensor,
                reshard.after if reshard else "",
                kind == "all_gather" and "all_to_all" in context.frames,
                reshard.number if reshard else None,
                # A step that is an op of the graph comes after the step before it.
                reshard.source if reshard and running.is_distributed else self._flow.maker(operand),
                call.pieces,
            )
            self._journal.write(entry, flush=True)
            if self._agreement is not None:
                file, line, _ = context.site.place
                where = f" at {os.path.basename(file)}:{line}"
                self._agreement.check(call.channel, call.signature or "send or recv", where)


def _cause(running: _Running, context: stack.Context) -> tuple[str, bool]:
    """Why a collective is issued, and whether DTensor chose it."""
    if "operands" in context.frames:
        op, index = internals.resharded_operand(context.frames["operands"])
        return f"{op}, operand {index}", True
    if running.is_distributed:
        return running.name, True
    return context.cause or ("gradient hook" if context.site.phase == "backward" else ""), False


def _mesh_at_work(running: _Running, context: stack.Context, reshard: Reshard | None) -> Any:
    if reshard:
        return reshard.mesh
    if "fsdp" in context.frames:
        return internals.fsdp_unit(context.frames["fsdp"])[1]
    return next((one.device_mesh for one in running.inputs if isinstance(one, DTensor)), None)
