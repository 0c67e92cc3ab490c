"""What the Python stack says of the op that is running: whose line it is, and who asked for it."""

import functools
import os
import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from shardviz.programs.lines import is_library
from shardviz.programs.pytorch import internals
from shardviz.programs.pytorch.entries import Place, Site
from shardviz.programs.pytorch.modules import Modules
from shardviz.programs.records import Phase

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_HERE = os.path.join(os.path.dirname(__file__), "")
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


class Mark(str):
    """Where an autograd node was made. As text, it is what torch prints if that node fails."""

    site: Site
    cause: str


@dataclass
class Context:
    site: Site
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
        if file.startswith(_HERE):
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


def read(modules: Modules) -> Context:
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
    elif phase == "backward" and isinstance(mark := internals.running_node_mark(), Mark):
        place = place if "user" in outer else mark.site.place
        if "module" not in outer:  # or else a checkpointed module is running forward again
            module = mark.site.module
            cause = f"backward of {mark.cause}" if mark.cause and "user" not in outer else cause
    return Context(Site(fallback if place is _NOWHERE else place, module, phase), cause, inner)


def mark_here(modules: Modules) -> Mark:
    context = read(modules)
    mark = Mark('  File "{}", line {}, in {}\n'.format(*context.site.place))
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
