"""The names of the modules that run, where each was called, and their parameters."""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType

import torch
from torch import nn

from shardviz.programs.pytorch.entries import Held, Place
from shardviz.programs.pytorch.tensors import facts_of


class Modules:
    def __init__(self, on_parameter: Callable[[Held], None]) -> None:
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
            self._on_parameter(Held(name, facts_of(parameter)))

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
