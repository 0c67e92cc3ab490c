"""Which block of a tensor each rank holds, for all ranks at once."""

from typing import NamedTuple

import numpy as np

from shardviz.axes.model.mesh import index_on
from shardviz.axes.model.rule import Shape
from shardviz.axes.model.sharding import Sharding
from shardviz.axes.model.subaxes import ways


class Boxes(NamedTuple):
    """Half-open ranges, indexed [dim, rank]. An empty one has stop == start."""

    starts: np.ndarray
    stops: np.ndarray

    def sizes(self) -> np.ndarray:
        """The number of elements in each box."""
        return (self.stops - self.starts).prod(axis=0)

    def shared_with(self, other: "Boxes") -> "Boxes":
        starts = np.maximum(self.starts, other.starts)
        return Boxes(starts, np.maximum(starts, np.minimum(self.stops, other.stops)))

    def of(self, rank: int) -> "Boxes":
        """One rank's box, shaped to be compared with every rank's."""
        return Boxes(self.starts[:, [rank]], self.stops[:, [rank]])

    def inside(self, outer: "Boxes") -> tuple[slice, ...]:
        """The index of one rank's box in a tile that holds it."""
        if not self.sizes().all():
            # An empty box may lie anywhere, but keeps its shape.
            return Boxes(self.starts * 0, self.stops - self.starts).slices(0)
        return Boxes(self.starts - outer.starts, self.stops - outer.starts).slices(0)

    def slices(self, rank: int) -> tuple[slice, ...]:
        return tuple(map(slice, self.starts[:, rank].tolist(), self.stops[:, rank].tolist()))


def boxes_of(shape: Shape, sharding: Sharding) -> Boxes:
    starts = np.zeros((len(shape), sharding.mesh.size), np.int64)
    stops = np.empty_like(starts)
    for dim, (length, axes) in enumerate(zip(shape, sharding.dims, strict=True)):
        stops[dim] = length
        cuts = [(axis,) for axis in axes] if sharding._nested else [axes]
        for cut in filter(None, cuts):
            index = index_on(sharding.mesh, cut)
            starts[dim], stops[dim] = part_of(starts[dim], stops[dim], index, ways(cut))
    return Boxes(starts, stops)


def part_of(
    start: np.ndarray | int, stop: np.ndarray, index: np.ndarray, parts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Part `index` of [start, stop). All have the rounded-up length but the last ones."""
    length = -((start - stop) // parts)
    first = np.minimum(start + index * length, stop)
    return first, np.minimum(first + length, stop)


def total(counts: np.ndarray) -> int:
    """An exact sum, also past 2^63."""
    if int(counts.max(initial=0)) * counts.size < 2**63:
        return int(counts.sum())
    return sum(counts.tolist())
