"""All of torch's private API that tracing leans on."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist

from shardviz.errors import ShardvizError

TRIED = "2.13"

try:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.distributed_c10d import (
        _get_default_store,
        _resolve_process_group,
        _world,
    )
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._collective_utils import shard_dim_alltoall
    from torch.distributed.tensor._dispatch import OpDispatcher
    from torch.distributed.tensor._redistribute import redistribute_local_tensor
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache as clear_sharding_cache
    from torch.utils._python_dispatch import TorchDispatchMode

    def _code(function: Any) -> CodeType:
        return inspect.unwrap(function).__code__

    MODULE_CALL = _code(torch.nn.Module._call_impl)
    BACKWARD_CALL = _code(torch.autograd.graph._engine_run_backward)
    RESHARD = _code(redistribute_local_tensor)
    RESHARD_OPERANDS = _code(OpDispatcher.redistribute_local_args)
    ALL_TO_ALL = _code(shard_dim_alltoall)
    FSDP_UNSHARD = _code(FSDPParamGroup.unshard)
    FSDP_REDUCE = _code(FSDPParamGroup.post_backward)
except (ImportError, AttributeError) as error:
    raise ShardvizError(
        f"Tracing needs a private part of torch that {torch.__version__} lacks ({error}). "
        f"It has been tried with torch {TRIED}: install that."
    ) from error

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "clear_sharding_cache",
    "unset_fake_temporarily",
]


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def marking_autograd_nodes(mark: Callable[[], str]) -> Iterator[None]:
    """Have each new autograd node keep `mark()`, where anomaly mode would keep a slow traceback."""
    with (
        replaced(torch.fx.traceback, "format_stack", lambda: [mark()]),
        torch.autograd.set_detect_anomaly(True, check_nan=False),
    ):
        yield


def running_node_mark() -> Any:
    """The mark of the autograd node that is running. A gradient's accumulator has no one line."""
    node: Any = torch._C._current_autograd_node()
    if node is None or node.name().endswith("AccumulateGrad"):
        return None
    return node.metadata.get("traceback_", [None])[0]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def reshard_arguments(frame: FrameType) -> tuple[torch.Tensor, Any, Any]:
    """From a frame of `RESHARD`: the tile, and its specs before and after."""
    variables = frame.f_locals
    return variables["local_tensor"], variables["current_spec"], variables["target_spec"]


def resharded_operand(frame: FrameType) -> tuple[str, int]:
    """From a frame of `RESHARD_OPERANDS`: the op's name, and the operand's index."""
    variables = frame.f_locals
    return str(variables["suggested_input_schema"].op.overloadpacket), variables["i"]


def fsdp_unit(frame: FrameType) -> tuple[torch.nn.Module, Any]:
    """From a frame of `FSDP_UNSHARD` or `FSDP_REDUCE`: the module and the mesh that it serves."""
    unit = frame.f_locals["self"]
    return unit.modules[0], unit.mesh_info.mesh


def tile(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a tensor, without running any op."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return local.elem if isinstance(local, AsyncCollectiveTensor) else local


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def storage_of(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views, and with a DTensor made of it."""
    local = tile(tensor)
    return local.untyped_storage()._cdata if torch._C._has_storage(local) else id(local)


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def group_of(arguments: dict[str, Any]) -> dist.ProcessGroup:
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        return _resolve_process_group(group)  # type: ignore[arg-type]
    return group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)  # type: ignore[arg-type]


def own_groups() -> list[dist.ProcessGroup]:
    return list(_world.pg_map)


def store() -> dist.Store:
    return _get_default_store()


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def group_names(mesh: Any) -> list[str]:
    """By axis; none on a rank outside the mesh."""
    return getattr(mesh, "_dim_group_names", [])


def join_fake_world(size: int) -> None:
    """Become rank 0 of a world whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


def finished_work(result: list[torch.Tensor]) -> Any:
    """A collective's handle, as ops return it."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


def skipping_ddp_checks() -> contextlib.AbstractContextManager[None]:
    """DDP compares the ranks' shapes through the values of tensors, which fake ones lack."""
    name = "_verify_param_shape_across_processes"
    return replaced(torch.nn.parallel.distributed, name, lambda *_: None)


def forget_fake_tensors(mode: FakeTensorMode) -> None:
    """Drop the mode's weak references, which keep `Module.to` from swapping a parameter."""
    mode.fake_tensor_converter.meta_converter.tensor_memo.clear()
