"""Which mesh axis a process group stands for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardviz.programs.pytorch import internals
from shardviz.programs.pytorch.entries import Meshed
from shardviz.programs.pytorch.tensors import axis_names


class Meshes:
    def __init__(self, on_mesh: Callable[[Meshed], None]) -> None:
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
                    self._on_mesh(Meshed(tuple(zip(axis_names(one), one.shape, strict=True))))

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
