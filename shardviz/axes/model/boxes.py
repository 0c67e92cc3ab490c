"""Which block of a tensor each rank holds, for all ranks at once."""

from typing import NamedTuple

import numpy as np

from shardviz.axes.model.mesh import Mesh, index_on
from shardviz.axes.model.rule import Shape
from shardviz.axes.model.subaxes import Axes, ways


class TileBoxes(NamedTuple):
    """Half-open ranges, indexed [dim, rank]. An empty one has stop == start."""

    starts: np.ndarray
    stops: np.ndarray

    def sizes(self) -> np.ndarray:
        """The number of elements in each box."""
        return (self.stops - self.starts).prod(axis=0)

    def shared_with(self, other: "TileBoxes") -> "TileBoxes":
        starts = np.maximum(self.starts, other.starts)
        return TileBoxes(starts, np.maximum(starts, np.minimum(self.stops, other.stops)))

    def of(self, rank: int) -> "TileBoxes":
        """One rank's box, shaped to be compared with every rank's."""
        return TileBoxes(self.starts[:, [rank]], self.stops[:, [rank]])

    def inside(self, outer: "TileBoxes") -> tuple[slice, ...]:
        """The index of one rank's box in a tile that holds it."""
        if not self.sizes().all():
            # An empty box may lie anywhere, but keeps its shape.
            return TileBoxes(self.starts * 0, self.stops - self.starts).slices(0)
        return TileBoxes(self.starts - outer.starts, self.stops - outer.starts).slices(0)

    def slices(self, rank: int) -> tuple[slice, ...]:
        return tuple(map(slice, self.starts[:, rank].tolist(), self.stops[:, rank].tolist()))


def tile_boxes(shape: Shape, mesh: Mesh, dims: tuple[Axes, ...], nested: bool) -> TileBoxes:
    """With `nested` a dim is split once per axis, as DTensor does; else once in all."""
    starts = np.zeros((len(shape), mesh.size), np.int64)
    stops = np.empty_like(starts)
    for dim, (length, axes) in enumerate(zip(shape, dims, strict=True)):
        stops[dim] = length
        splits = [(axis,) for axis in axes] if nested else [axes]
        for split in filter(None, splits):
            index = index_on(mesh, split)
            starts[dim], stops[dim] = part_of(starts[dim], stops[dim], index, ways(split))
    return TileBoxes(starts, stops)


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
