"""What the Python stack says of the running op: its line, its module, and who asked for it."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from shardviz.programs.model.lines import is_library
from shardviz.programs.model.program import Phase
from shardviz.programs.torch import internals
from shardviz.programs.torch.journal import CallSite, ParameterEntry, Place
from shardviz.programs.torch.tensors import tensor_info

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_TRACER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_SETUP = (
    "distribute_tensor",
    "distribute_module",
    "parallelize_module",
    "fully_shard",
    "init_device_mesh",
    "DeviceMesh.__init__",
    "new_group",
    "DistributedDataParallel.__init__",
    "FullyShardedDataParallel.__init__",
    "Module._apply",
    "Module.load_state_dict",
)
_ROLES = {
    internals.MODULE_CALL: "module",
    internals.BACKWARD_CALL: "engine",
    internals.RESHARD: "reshard",
    internals.RESHARD_OPERANDS: "operands",
    internals.ALL_TO_ALL: "all_to_all",
    internals.FSDP_UNSHARD: "fsdp",
    internals.FSDP_REDUCE: "fsdp",
}
_NOWHERE: Place = ("", 0, "")


class ModuleTracker:
    def __init__(self, on_parameter: Callable[[ParameterEntry], None]) -> None:
        self.called_at: dict[int, Place] = {}
        self._on_parameter = on_parameter
        self._names: dict[int, str] = {}
        self._roots: Counter[str] = Counter()
        self._kept: dict[int, object] = {}  # alive, so that their ids stay theirs

    def name(self, module: nn.Module) -> str:
        return self._names.get(id(module), type(module).__name__)

    def meet(self, module: nn.Module) -> None:
        """Call this before the module's own hooks, while FSDP's parameters are still sharded."""
        if id(module) in self._names:
            return
        root = self._owner(module)
        title = type(root).__name__.removeprefix("FSDP")  # fully_shard renames the class
        self._roots[title] += 1
        title += f"#{self._roots[title]}" if self._roots[title] > 1 else ""
        prefix = title if self._names else ""  # the first model's parts go by their plain names
        for name, part in root.named_modules(prefix=prefix):
            self._names.setdefault(id(part), name or title)
            self._kept[id(part)] = part
        for name, parameter in root.named_parameters(prefix=prefix):
            if not nn.parameter.is_lazy(parameter):
                self.hold(name, parameter)

    def hold(self, name: str, parameter: torch.Tensor) -> None:
        if id(parameter) not in self._kept:
            self._kept[id(parameter)] = parameter
            self._on_parameter(ParameterEntry(name, tensor_info(parameter)))

    def _owner(self, module: nn.Module) -> nn.Module:
        """The outermost module that holds this one and is running a method, such as `generate`."""
        frame: FrameType | None = sys._getframe()
        owner = module
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",):
                outer = frame.f_locals.get("self")
                if isinstance(outer, nn.Module) and any(one is module for one in outer.modules()):
                    owner = outer
            frame = frame.f_back
        return owner


class NodeMark(str):
    """Where an autograd node was made. As text, it is what torch prints if that node fails."""

    site: CallSite
    cause: str


@dataclass
class StackContext:
    site: CallSite
    cause: str  # the function of torch.distributed that was called, if any
    frames: dict[str, FrameType]  # the innermost of each role, below the user's line


def call(fn: Any, args: tuple[Any, ...]) -> None:
    """Run the traced function. The stack is read no further out than this."""
    fn(*args)


@functools.cache
def _role(code: CodeType, file: str) -> str:
    """`file` is a key too, since code objects from two files can be equal."""
    if code is call.__code__:
        return "start"
    if not file.startswith(_TORCH):
        if file.startswith(_TRACER):
            return ""
        # A model from an installed package has lines worth showing; its helpers have not.
        return "user" if not is_library(file) or code.co_name == "forward" else "library"
    path, name = file.removeprefix(_TORCH).replace(os.sep, "/"), code.co_qualname
    if code in _ROLES:
        return _ROLES[code]
    if name in _SETUP or (path.startswith("nn/modules/") and code.co_name == "__init__"):
        return "setup"
    if path.startswith(("optim/", "nn/utils/clip_grad")):
        return "optimizer"
    if path == "distributed/tensor/parallel/style.py" and "<locals>" not in name:
        return "style"
    return "request" if path.startswith("distributed/") and "<" not in name else ""


def _place(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def read(modules: ModuleTracker) -> StackContext:
    inner: dict[str, FrameType] = {}  # below the user's line
    outer: dict[str, FrameType] = {}  # below the backward call, or the traced function
    place = fallback = _NOWHERE
    mark, past_engine = None, False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (role := _role(frame.f_code, frame.f_code.co_filename)) != "start":
        if role == "engine":
            past_engine = True
        elif role == "user" and place is _NOWHERE:
            place = _place(frame)
            outer |= {} if past_engine else {"user": frame}
        elif role == "library":
            fallback = _place(frame)
        elif role and not past_engine:
            outer.setdefault(role, frame)
            if place is _NOWHERE and (role in ("request", "setup") or role not in inner):
                inner[role] = frame
        frame = frame.f_back

    phase = _phase(outer)
    module = modules.name(outer["module"].f_locals["self"]) if "module" in outer else ""
    cause = _cause(inner)
    if "fsdp" in inner:  # a prefetch, or the last reduction, runs in another module's time
        owner, _ = internals.fsdp_unit(inner["fsdp"])
        place, module = modules.called_at.get(id(owner), place), modules.name(owner)
    elif phase == "backward" and isinstance(mark := internals.running_node_mark(), NodeMark):
        place = place if "user" in outer else mark.site.place
        if "module" not in outer:  # or else a checkpointed module is running forward again
            module = mark.site.module
            cause = f"backward of {mark.cause}" if mark.cause and "user" not in outer else cause
    return StackContext(
        CallSite(fallback if place is _NOWHERE else place, module, phase), cause, inner
    )


def mark_here(modules: ModuleTracker) -> NodeMark:
    context = read(modules)
    mark = NodeMark('  File "{}", line {}, in {}\n'.format(*context.site.place))
    mark.site, mark.cause = context.site, context.cause
    return mark


def _phase(frames: dict[str, FrameType]) -> Phase:
    if internals.in_backward():
        return "backward"
    if "optimizer" in frames:
        return "optimizer"
    return "setup" if "setup" in frames and "module" not in frames else "forward"


def _cause(frames: dict[str, FrameType]) -> str:
    if "fsdp" in frames:
        is_unshard = frames["fsdp"].f_code is internals.FSDP_UNSHARD
        return "FSDP parameters" if is_unshard else "FSDP gradients"
    if "setup" in frames:
        return frames["setup"].f_code.co_qualname.removesuffix(".__init__")
    if "style" in frames:
        style, _, method = frames["style"].f_code.co_qualname.partition(".")
        return f"{style} {'output' if 'out' in method else 'input'}"
    return frames["request"].f_code.co_name if "request" in frames else ""
