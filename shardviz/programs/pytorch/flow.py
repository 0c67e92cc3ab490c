"""Which op made each tensor, and which redistributions only take back the one before."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from shardviz.programs.pytorch.entries import Facts, Place, Undid
from shardviz.programs.pytorch.internals import reshard_arguments, storage_of
from shardviz.programs.pytorch.tensors import dtype_name, size_of, written


@dataclass
class Reshard:
    """One redistribution of a DTensor, which may take several collectives or none."""

    number: int
    place: Place
    mesh: Any
    tensor: Facts  # as it was before
    after: str
    source: int | None  # the op that made the tensor
    undoes: Undid | None = None


class Flow:
    """Tensors go by their storage, so that views, `to_local` and `from_local` break no edge."""

    def __init__(self) -> None:
        self._maker: dict[int, int] = {}
        self._unused: dict[int, Reshard] = {}  # results of redistributions that nothing has read
        self._numbers = itertools.count()
        self._running: tuple[FrameType, Reshard] | None = None

    def reshard_in(self, frame: FrameType, place: Place) -> tuple[Reshard, bool]:
        """The redistribution that this frame is doing, and whether it is news."""
        if self._running and self._running[0] is frame:
            return self._running[1], False
        local, source, target = reshard_arguments(frame)
        facts = Facts(tuple(source.shape), dtype_name(local.dtype), written(source.placements))
        after = written(target.placements)
        new = Reshard(next(self._numbers), place, source.mesh, facts, after, self.maker(local))
        old = self._unused.get(storage_of(local))
        if old and old.mesh == new.mesh and old.tensor == facts._replace(placements=new.after):
            numbers = old.number, new.number
            new.undoes = Undid(numbers, old.place, place, new.after, old.after)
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

    def made(self, tensors: Iterable[torch.Tensor], op: int, reshard: Reshard | None) -> None:
        for storage in map(storage_of, tensors):
            self._maker[storage] = op
            if reshard is None:
                self._unused.pop(storage, None)
            else:
                self._unused[storage] = reshard
