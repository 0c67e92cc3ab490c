"""Tensors and meshes, described without running any op."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardviz.programs.torch import internals
from shardviz.programs.torch.journal import MeshEntry, TensorInfo
from shardviz.text import dtype_name


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def size_of(*values: Any) -> int:
    return sum(one.numel() * one.dtype.itemsize for one in tensors_in(values))


def written(placements: Sequence[Any]) -> str:
    """Placements as users type them: "[Shard(0), Replicate()]"."""
    words = (
        f"Partial({one.reduce_op})" if one.is_partial() else repr(one).replace("(dim=", "(")
        for one in placements
    )
    return f"[{', '.join(words)}]"


def tensor_info(tensor: torch.Tensor) -> TensorInfo:
    if tensor.is_nested:  # it has no one shape
        return TensorInfo(dtype=dtype_name(tensor.dtype))
    placements = written(tensor.placements) if isinstance(tensor, DTensor) else ""
    sizes = size_of(tensor), size_of(internals.tile(tensor))
    return TensorInfo(tuple(tensor.shape), dtype_name(tensor.dtype), placements, *sizes)


def axis_names(mesh: Any) -> tuple[str, ...]:
    return mesh.mesh_dim_names or tuple(f"dim_{index}" for index in range(mesh.ndim))


def uneven_heads(name: str, args: Sequence[Any]) -> tuple[int, tuple[str, ...], int] | None:
    """The (heads, axes, ways) of a reshape or an attention whose heads its axes do not divide."""
    tensor = args[0] if args else None
    if not isinstance(tensor, DTensor):
        return None
    if name in ("aten.view", "aten._unsafe_view", "aten.reshape"):
        heads = _leading_parts(tensor.shape, args[1]) if isinstance(args[1], Sequence) else {}
    elif name.startswith("aten._scaled_dot_product"):
        heads = {1: tensor.shape[1]}
    else:
        return None
    mesh = tensor.device_mesh
    for dim, parts in heads.items():
        over = [axis for axis, one in enumerate(tensor.placements) if one.is_shard(dim)]
        ways = math.prod(mesh.size(axis) for axis in over)
        if parts % ways:
            return parts, tuple(axis_names(mesh)[axis] for axis in over), ways
    return None


def _leading_parts(shape: Sequence[int], target: Sequence[int]) -> dict[int, int]:
    """For each dim that a reshape splits, the size of its first factor."""
    known = math.prod(size for size in target if size != -1) or 1
    sizes = [math.prod(shape) // known if size == -1 else size for size in target]
    starting_at = {math.prod(sizes[:dim]): size for dim, size in enumerate(sizes) if size > 1}
    firsts = {dim: starting_at.get(math.prod(shape[:dim])) for dim in range(len(shape))}
    return {
        dim: first
        for dim, first in firsts.items()
        if first and first < shape[dim] and shape[dim] % first == 0
    }


class MeshTracker:
    def __init__(self, on_mesh: Callable[[MeshEntry], None]) -> None:
        self._on_mesh = on_mesh
        self._met: dict[int, DeviceMesh] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Meet each mesh that is made, since plain calls may use only its groups."""
        make = DeviceMesh.__init__

        def make_and_meet(mesh: DeviceMesh, *args: Any, **options: Any) -> None:
            make(mesh, *args, **options)
            self.meet(mesh)

        with internals.replaced(DeviceMesh, "__init__", make_and_meet):
            yield

    def meet(self, mesh: DeviceMesh) -> None:
        for one in (internals.root_mesh(mesh), mesh):
            if id(one) not in self._met:
                self._met[id(one)] = one
                if one is internals.root_mesh(mesh):
                    self._on_mesh(MeshEntry(tuple(zip(axis_names(one), one.shape, strict=True))))

    def axis_of(self, group: dist.ProcessGroup, at_work: DeviceMesh | None) -> str:
        """Meshes may share a group: the one at work names it, or else the latest."""
        if at_work is not None:
            self.meet(at_work)
        for mesh in filter(None, [at_work, *reversed(self._met.values())]):
            if group.group_name in (names := internals.group_names(mesh)):
                return axis_names(mesh)[names.index(group.group_name)]
        if group.group_desc not in ("default_pg", "mesh_default", "undefined"):
            return group.group_desc.removeprefix("mesh_")
        return "world" if group.size() == dist.get_world_size() else f"group of {group.size()}"
