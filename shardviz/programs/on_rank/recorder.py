"""The dispatch mode that writes every op and collective of one rank in its journal."""

import contextlib
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_pre_hook

from shardviz.comm.group import Group
from shardviz.comm.kinds import Kind
from shardviz.programs.on_rank.call_check import CallCheck
from shardviz.programs.torch import internals, stack
from shardviz.programs.torch.collectives import NAMESPACES, calls_of, kind_of
from shardviz.programs.torch.internals import reshard_arguments, storage_of
from shardviz.programs.torch.journal import (
    CallEntry,
    Journal,
    OpEntry,
    Place,
    RoundTripEntry,
    TensorInfo,
    UnevenEntry,
)
from shardviz.programs.torch.stack import ModuleTracker
from shardviz.programs.torch.tensors import (
    MeshTracker,
    size_of,
    tensor_info,
    tensors_in,
    uneven_heads,
    written,
)
from shardviz.text import dtype_name

_NOT_OPS = ("prim", "profiler", *NAMESPACES)  # but for collectives: waits and wrappers


@dataclass
class Redistribution:
    """One redistribution of a DTensor, which may take several collectives or none."""

    number: int
    place: Place
    mesh: Any
    tensor: TensorInfo  # as it was before
    after: str
    source: int | None  # the op that made the tensor
    undoes: RoundTripEntry | None = None


class DataFlow:
    """Tensors go by their storage, so that views, `to_local` and `from_local` break no edge."""

    def __init__(self) -> None:
        self._maker: dict[int, int] = {}
        self._unused: dict[int, Redistribution] = {}  # by a result that nothing has read
        self._numbers = itertools.count()
        self._running: tuple[FrameType, Redistribution] | None = None

    def reshard_in(self, frame: FrameType, place: Place) -> tuple[Redistribution, bool]:
        """The redistribution that this frame is doing, and whether it is news."""
        if self._running and self._running[0] is frame:
            return self._running[1], False
        local, source, target = reshard_arguments(frame)
        info = TensorInfo(tuple(source.shape), dtype_name(local.dtype), written(source.placements))
        after = written(target.placements)
        new = Redistribution(
            next(self._numbers), place, source.mesh, info, after, self.maker(local)
        )
        old = self._unused.get(storage_of(local))
        if old and old.mesh == new.mesh and old.tensor == info._replace(placements=new.after):
            numbers = old.number, new.number
            new.undoes = RoundTripEntry(numbers, old.place, place, new.after, old.after)
        self._running = frame, new
        return new, True

    def inputs(self, tensors: Iterable[torch.Tensor]) -> tuple[tuple[int, int], ...]:
        """The (op, bytes) that made each of these."""
        makers = ((self.maker(one), size_of(one)) for one in tensors)
        return tuple({op: size for op, size in makers if op is not None}.items())

    def maker(self, tensor: torch.Tensor | None) -> int | None:
        return None if tensor is None else self._maker.get(storage_of(tensor))

    def used(self, tensors: Iterable[torch.Tensor]) -> None:
        for one in tensors if self._unused else ():
            self._unused.pop(storage_of(one), None)

    def made(
        self, tensors: Iterable[torch.Tensor], op: int, reshard: Redistribution | None
    ) -> None:
        for storage in map(storage_of, tensors):
            self._maker[storage] = op
            if reshard is None:
                self._unused.pop(storage, None)
            else:
                self._unused[storage] = reshard


@dataclass
class _RunningOp:
    """An op that the user's code or the autograd engine called."""

    number: int
    name: str
    inputs: list[torch.Tensor]
    is_distributed: bool
    communicates: bool = False


class OpRecorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, journal: Journal, call_check: CallCheck | None, *, with_ops: bool) -> None:
        super().__init__()
        self.modules = ModuleTracker(journal.write)
        self.calls_made: Counter[Group | None] = Counter()
        self.uneven_error: BaseException | None = None
        self._journal, self._call_check, self._with_ops = journal, call_check, with_ops
        self._flow = DataFlow()
        self._numbers = itertools.count()
        self._running: _RunningOp | None = None
        self._meshes = MeshTracker(journal.write)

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
        kind = kind_of(func)
        if self._running is None and (kind or func.namespace not in _NOT_OPS):
            return self._run(func, kind, is_wrapped, args, kwargs)
        if is_wrapped:
            return NotImplemented  # DTensor goes first, and this mode then sees what it does
        if self._running is not None and (kind or func.is_view):
            # An operand that is only sliced into shards is redistributed by views alone.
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
            self._journal.write(UnevenEntry(context.site.place, *uneven))
        running = self._running = _RunningOp(next(self._numbers), name, inputs, bool(distributed))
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
            self._note(running, str(kind or name), made, context, reshard)
        return result

    def _note(
        self,
        running: _RunningOp,
        name: str,
        made: list[torch.Tensor],
        context: stack.StackContext,
        reshard: Redistribution | None,
    ) -> None:
        if self._with_ops and context.site.phase != "setup":
            result = tensor_info(made[0]) if made else TensorInfo()
            inputs = self._flow.inputs(running.inputs)
            self._journal.write(OpEntry(running.number, name, context.site, result, inputs))
        self._flow.used(running.inputs)
        self._flow.made(made, running.number, reshard)

    def _meet(self, tensors: list[DTensor], context: stack.StackContext) -> None:
        is_bare = context.site.phase == "forward" and not context.site.module
        for tensor in tensors:
            self._meshes.meet(tensor.device_mesh)
            if is_bare and tensor.requires_grad and tensor.is_leaf:
                self.modules.hold(f"DTensor{list(tensor.shape)}", tensor)

    def _reshard(self, context: stack.StackContext) -> Redistribution | None:
        if "reshard" not in context.frames:
            return None
        reshard, is_new = self._flow.reshard_in(context.frames["reshard"], context.site.place)
        if is_new and reshard.undoes and context.site.phase == "forward":
            self._journal.write(reshard.undoes)
        return reshard

    def _issue(
        self,
        kind: str,
        arguments: dict[str, Any],
        context: stack.StackContext,
        reshard: Redistribution | None,
    ) -> None:
        running = self._running
        assert running is not None
        running.communicates = True
        cause, implicit = _cause(running, context)
        for call, process_group, moved, given in calls_of(kind, arguments, self.calls_made):
            operand = running.inputs[0] if running.is_distributed else given
            tensor = TensorInfo() if operand is None else tensor_info(operand)
            entry = CallEntry(
                call,
                moved,
                process_group.size(),
                (self._meshes.axis_of(process_group, _mesh_at_work(running, context, reshard)),),
                context.site,
                running.number,
                cause,
                implicit,
                reshard.tensor if reshard else tensor,
                reshard.after if reshard else "",
                kind == Kind.ALL_GATHER and "all_to_all" in context.frames,
                reshard.number if reshard else None,
                # A step that is an op of the graph comes after the step before it.
                reshard.source if reshard and running.is_distributed else self._flow.maker(operand),
            )
            self._journal.write(entry, flush=True)
            self.calls_made[call.group] += 1
            if self._call_check is not None:
                file, line, _ = context.site.place
                where = f" at {os.path.basename(file)}:{line}"
                self._call_check.check(call, where)


def _cause(running: _RunningOp, context: stack.StackContext) -> tuple[str, bool]:
    """Why a collective is issued, and whether DTensor chose it."""
    if "operands" in context.frames:
        op, index = internals.resharded_operand(context.frames["operands"])
        return f"{op}, operand {index}", True
    if running.is_distributed:
        return running.name, True
    return context.cause or ("gradient hook" if context.site.phase == "backward" else ""), False


def _mesh_at_work(
    running: _RunningOp, context: stack.StackContext, reshard: Redistribution | None
) -> Any:
    if reshard:
        return reshard.mesh
    if "fsdp" in context.frames:
        return internals.fsdp_unit(context.frames["fsdp"])[1]
    return next((one.device_mesh for one in running.inputs if isinstance(one, DTensor)), None)
