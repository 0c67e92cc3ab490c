"""Running one rank of a world that was not started, by default on tensors without values."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardviz.programs.model.lines import is_library
from shardviz.programs.torch import internals
from shardviz.programs.torch.internals import FakeTensor, FakeTensorMode
from shardviz.programs.torch.tensors import tensors_in

aten = torch.ops.aten


@contextlib.contextmanager
def fake_world(size: int, on_assumed: Callable[[], None], *, allocate: bool) -> Iterator[None]:
    """Only for a process that is thrown away afterwards."""
    gc.freeze()  # or each full collection searches all of torch's own objects
    internals.join_fake_world(size)
    os.environ["WORLD_SIZE"] = str(size)
    with contextlib.nullcontext() if allocate else _weightless(on_assumed), _SumsWithResults():
        yield


class _SumsWithResults(internals.TorchDispatchMode):
    """DDP reads a gradient from its all-reduce's future, which the fake group leaves empty."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.c10d.allreduce_.default:
            return result[0], internals.finished_work(args[0])
        return result


@contextlib.contextmanager
def _weightless(on_assumed: Callable[[], None]) -> Iterator[None]:
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    swap, enter, leave = torch.utils.swap_tensors, FakeTensorMode.__enter__, FakeTensorMode.__exit__

    def swap_tensors(*pair: torch.Tensor) -> None:
        internals.forget_fake_tensors(fake)
        swap(*pair)

    def ours_for_users(method: Any) -> Any:
        """Tensors of two fake modes cannot meet, so the user's own stands for this one."""

        def call(mode: FakeTensorMode, *args: Any) -> Any:
            return method(mode if is_library(sys._getframe(1).f_code.co_filename) else fake, *args)

        return call

    with (
        fake,
        _FewValues(on_assumed),
        internals.skipping_ddp_checks(),
        internals.replaced(FakeTensor, "__format__", _format),
        internals.replaced(torch.utils, "swap_tensors", swap_tensors),
        internals.replaced(FakeTensorMode, "__enter__", ours_for_users(enter)),
        internals.replaced(FakeTensorMode, "__exit__", ours_for_users(leave)),
    ):
        yield


def _format(tensor: torch.Tensor, how: str) -> str:
    """So that f"{loss:.3f}" works."""
    return format(tensor.item(), how) if how else str(tensor)


class _FewValues(internals.TorchDispatchMode):
    """Keeps integers from `arange` and `tensor` real, as meshes need, and makes up `item()`."""

    supports_higher_order_operators = True

    def __init__(self, on_assumed: Callable[[], None]) -> None:
        super().__init__()
        self._on_assumed = on_assumed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and _has_no_value(args[0]):
            self._on_assumed()
            dtype = args[0].dtype
            return False if dtype == torch.bool else 1.0 if dtype.is_floating_point else 1
        if not types and _counts_integers(func, args, kwargs):
            with internals.unset_fake_temporarily():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _has_no_value(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None


def _counts_integers(func: Any, args: Any, kwargs: Any) -> bool:
    dtype = kwargs.get("dtype")
    if dtype is not None and dtype.is_floating_point:
        return False
    if getattr(func, "overloadpacket", None) is aten.arange:
        is_here = kwargs.get("device") in (None, torch.device("cpu"))
        return is_here and all(isinstance(one, int) for one in args)
    tensors = list(tensors_in([*args, *kwargs.values()]))
    return bool(tensors) and not any(one.is_floating_point() or one.is_meta for one in tensors)
