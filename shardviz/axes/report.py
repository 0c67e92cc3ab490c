"""What the reports of this subject share, and the two that describe a single tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from shardviz.axes import facts, findings
from shardviz.axes.boxes import boxes_of, total
from shardviz.axes.limits import MAX_NDIM, at_most
from shardviz.axes.model.mesh import Mesh, devices_by_rank, whole_number
from shardviz.axes.model.move import Move, checked
from shardviz.axes.model.rule import Shape
from shardviz.axes.model.shapes import ITEM_SIZES, shape_text
from shardviz.axes.model.sharding import Sharding, tiling_axes
from shardviz.axes.model.subaxes import ways
from shardviz.axes.transfers import traffic_table
from shardviz.errors import InputError
from shardviz.report import Comparison, Finding, Invocation, Origin, Report
from shardviz.text import byte_size, counted

if TYPE_CHECKING:
    import pandas as pd

    from shardviz.axes.run import Run
    from shardviz.runtime import Ranks


def frame(columns: Any, **options: Any) -> pd.DataFrame:
    """A DataFrame. pandas is loaded only now, as resolving an op does not need it."""
    import pandas as pd

    return pd.DataFrame(columns, **options)


def traffic_frame(table: np.ndarray) -> pd.DataFrame:
    sources, targets = np.nonzero(table)
    return frame({"source": sources, "target": targets, "bytes": table[sources, targets]})


class Computed(Report):
    """A report that holds its model, and makes facts and frames from it when they are asked for."""

    mesh: Mesh
    _frame_names: ClassVar[tuple[str, ...]]  # each is a cached property

    def __init__(self, mesh: Mesh, source: Invocation | None) -> None:
        self.mesh = mesh
        self.origin = Origin(False, mesh.size)
        self._invocation = source

    @classmethod
    def _from_facts(cls, saved: facts.Facts) -> Self:
        raise NotImplementedError

    @cached_property
    def _frames(self) -> Mapping[str, pd.DataFrame]:  # type: ignore[override]
        return {name: getattr(self, name) for name in self._frame_names}

    @property
    def summary(self) -> pd.DataFrame:
        return getattr(self, self._frame_names[0])

    @classmethod
    def _restore(
        cls, facts: Mapping[str, Any], frames: Mapping[str, pd.DataFrame], origin: Origin
    ) -> Self:
        report = cls._from_facts(facts)
        vars(report).update({name: frames[name] for name in cls._frame_names})
        return report


class Moving(Computed):
    """A report on tensors that move."""

    _moves: Mapping[str, Move]  # by tensor

    @cached_property
    def moved_bytes(self) -> int:
        """What all ranks together receive from other ranks."""
        return sum(move.moved_bytes for move in self._moves.values())

    @cached_property
    def reshards(self) -> pd.DataFrame:
        """[tensor, shape, source, target, pattern, moved_bytes, peak_bytes], a row a tensor."""
        return frame(
            {
                "tensor": name,
                "shape": shape_text(move.shape),
                "source": str(move.source),
                "target": str(move.target),
                "pattern": move.pattern,
                "moved_bytes": storable(move.moved_bytes),
                "peak_bytes": int(move.peak_bytes().max()),
            }
            for name, move in self._moves.items()
        )

    @cached_property
    def loads(self) -> pd.DataFrame:
        """[rank, received_bytes, peak_bytes]. The peak has every tensor at its own peak."""
        moves = self._moves.values()
        return frame(
            {
                "rank": np.arange(self.mesh.size),
                "received_bytes": sum(move.received_bytes() for move in moves),
                "peak_bytes": sum(move.peak_bytes() for move in moves),
            }
        )

    @cached_property
    def traffic(self) -> pd.DataFrame:
        """[source, target, bytes] for each pair of ranks that has any."""
        return traffic_frame(traffic_table(self._moves.values(), self.mesh.size))

    def _compare(self, other: Self) -> Comparison:
        return compare_traffic(self, other)


def compare_traffic(first: Moving | Run, second: Moving | Run) -> Comparison:
    before, after = first.moved_bytes, second.moved_bytes
    headline = f"Both move {byte_size(before)}"
    if before != after:
        verb = "falls" if after < before else "rises"
        headline = f"Traffic {verb} from {byte_size(before)} to {byte_size(after)}"
    old, new = (report.reshards.set_index("tensor") for report in (first, second))
    columns = {"before": old["moved_bytes"], "after": new["moved_bytes"]}
    columns |= {"pattern_before": old["pattern"], "pattern_after": new["pattern"]}
    table = {"reshards": frame(columns).reset_index()}
    return Comparison(headline, table, second.origin, title="Bytes moved", unit="bytes")


def storable(count: int) -> int | float:
    """Parquet has no integer past 2^63."""
    return count if count < 2**63 else float(count)


class Reshard(Moving):
    """One tensor's move from `source` to `target`. Make one with `reshard_plan`.

    >>> move = sv.axes.reshard_plan((8, 8), ("x", None), None, mesh={"x": 4})
    >>> move.headline
    'An all-gather of this 8×8 tensor moves 768 B, and a rank holds up to 320 B'
    """

    kind = "axes-reshard"
    view = "shardviz.axes.view:ReshardView"
    _frame_names = ("reshards", "loads")

    def __init__(self, move: Move, source: Invocation | None = None) -> None:
        super().__init__(move.source.mesh, source)
        self.shape, self.source, self.target = move.shape, move.source, move.target
        self._move = move
        self._moves = {"tensor": move}

    @property
    def pattern(self) -> str:
        """The collectives that it amounts to, such as "all-to-all" or "all-reduce + slice"."""
        return self._move.pattern

    @property
    def peak_bytes(self) -> int:
        """The most that any rank holds at once."""
        return int(self._move.peak_bytes().max())

    def run(self, *, ranks: Ranks = None) -> Run:
        """Move real tiles between as many ranks as the mesh has, and check each new tile."""
        from shardviz.axes.run import run_moves

        return run_moves(self._moves, None, (), ranks=ranks)

    @cached_property
    def _facts(self) -> facts.Facts:
        ends = {"source": self.source, "target": self.target}
        return {
            name: facts.tensor_facts(self.shape, end, self._move.dtype)
            for name, end in ends.items()
        }

    @classmethod
    def _from_facts(cls, saved: facts.Facts) -> Self:
        shape, source, dtype = facts.tensor_from(saved["source"])
        return cls(checked(Move(shape, source, facts.tensor_from(saved["target"])[1], dtype)))

    def _headline(self) -> str:
        tensor = f"this {shape_text(self.shape)} tensor"
        if self.pattern == "none":
            return f"Nothing moves: each rank already holds its tile of {tensor}"
        return (
            f"{findings.named_pattern(self.pattern).capitalize()} of {tensor} moves "
            f"{byte_size(self.moved_bytes) if self.moved_bytes else 'nothing'}, "
            f"and a rank holds up to {byte_size(self.peak_bytes)}"
        )

    def _findings(self) -> Iterable[Finding]:
        return findings.of_tensor("the target", self.shape, self.target, self._move.dtype)


class Tiles(Computed):
    """Which elements of a tensor each rank holds. Make one with `tiles`.

    >>> held = sv.axes.tiles((8, 8), ("x", None), mesh={"x": 2, "y": 2})
    >>> held.headline
    'This 8×8 tensor is cut into 2 tiles of 4×8 (128 B), each held by 2 ranks'
    >>> held.locate((5, 0))
    [2, 3]
    """

    kind = "axes-tiles"
    view = "shardviz.axes.view:TilesView"
    _frame_names = ("tiles",)

    def __init__(
        self, shape: Shape, sharding: Sharding, dtype: str, source: Invocation | None = None
    ) -> None:
        super().__init__(sharding.mesh, source)
        self.shape, self.sharding, self._dtype = shape, sharding, dtype
        self._boxes = boxes_of(shape, sharding)

    def slices(self, rank: int) -> tuple[slice, ...]:
        """The index of this rank's tile in the whole tensor."""
        if whole_number(rank, "A rank") >= self.mesh.size:
            raise InputError(f"There is no rank {rank}: choose from 0 to {self.mesh.size - 1}.")
        return self._boxes.slices(rank)

    def locate(self, index: Sequence[int]) -> list[int]:
        """The ranks that hold the element at this index."""
        entries = at_most(index, "The index's length", MAX_NDIM) if np.iterable(index) else [index]
        place = [whole_number(entry, "An index") for entry in entries]
        if len(place) != len(self.shape) or any(map(int.__ge__, place, self.shape)):
            raise InputError(f"The index {index} is not in a tensor of the shape {self.shape}.")
        column = np.array(place, np.int64)[:, None]
        inside = (self._boxes.starts <= column) & (column < self._boxes.stops)
        return np.flatnonzero(inside.all(axis=0)).tolist()

    @cached_property
    def tiles(self) -> pd.DataFrame:
        """[rank, device, elements, bytes], then start_D and stop_D for each dim D."""
        sizes = self._boxes.sizes()
        columns = {"rank": np.arange(self.mesh.size), "device": devices_by_rank(self.mesh)}
        columns |= {"elements": sizes, "bytes": sizes * ITEM_SIZES[self._dtype]}
        for dim, (starts, stops) in enumerate(zip(*self._boxes, strict=True)):
            columns |= {f"start_{dim}": starts, f"stop_{dim}": stops}
        return frame(columns)

    @cached_property
    def _facts(self) -> facts.Facts:
        return facts.tensor_facts(self.shape, self.sharding, self._dtype)

    @classmethod
    def _from_facts(cls, saved: facts.Facts) -> Self:
        return cls(*facts.tensor_from(saved))

    def _headline(self) -> str:
        count, sizes = ways(tiling_axes(self.sharding)), self._boxes.sizes()
        size = byte_size(int(sizes.max()) * ITEM_SIZES[self._dtype])
        tensor = f"This {shape_text(self.shape)} tensor"
        holders = counted(self.mesh.size // count, "rank")
        held = f"{'summed over' if self.sharding.unreduced else 'held by'} {holders}"
        if count == 1:
            return f"{tensor} ({size}) is not cut: all of it is {held}"
        largest = shape_text(tuple((self._boxes.stops - self._boxes.starts).max(axis=1)))
        limit = "" if total(sizes) == int(sizes.max()) * len(sizes) else "up to "
        return f"{tensor} is cut into {count:,} tiles of {limit}{largest} ({size}), each {held}"

    def _findings(self) -> Iterable[Finding]:
        return findings.of_tensor("the tensor", self.shape, self.sharding, self._dtype)

    def _compare(self, other: Self) -> Comparison:
        before, after = (report.tiles.set_index("rank")["bytes"] for report in (self, other))
        headline = (
            f"The largest tile goes from {byte_size(before.max())} to {byte_size(after.max())}"
        )
        table = frame({"before": before, "after": after}).reset_index()
        return Comparison(headline, {"tiles": table}, other.origin, title="Held", unit="bytes")
