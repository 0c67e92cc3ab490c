"""What the reports share that are computed from the model, with no ranks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

from shardviz.axes.model.mesh import Mesh
from shardviz.axes.model.move import Move, traffic_table
from shardviz.axes.model.timing import move_seconds
from shardviz.axes.report.comparison import compare_traffic
from shardviz.axes.report.frames import loads_frame, reshards_frame, traffic_frame
from shardviz.comm.hardware import Hardware
from shardviz.report import Comparison, Invocation, Origin, Report
from shardviz.text import duration

if TYPE_CHECKING:
    import pandas as pd

Facts = TypeVar("Facts")


class ComputedReport(Report[Facts]):
    """A report that holds its model, and makes facts and frames from it when they are asked for."""

    mesh: Mesh
    _frame_names: ClassVar[tuple[str, ...]]  # each is a cached property

    def __init__(self, mesh: Mesh, source: Invocation | None) -> None:
        self.mesh = mesh
        self.origin = Origin(False, mesh.size)
        self._invocation = source

    @classmethod
    def _from_facts(cls, facts: Facts) -> Self:
        raise NotImplementedError

    @cached_property
    def _frames(self) -> Mapping[str, pd.DataFrame]:  # type: ignore[override]
        return {name: getattr(self, name) for name in self._frame_names}

    @property
    def summary(self) -> pd.DataFrame:
        return getattr(self, self._frame_names[0])

    @classmethod
    def _restore(cls, facts: Facts, frames: Mapping[str, pd.DataFrame], origin: Origin) -> Self:
        report = cls._from_facts(facts)
        vars(report).update({name: frames[name] for name in cls._frame_names})
        return report


class ReshardingReport(ComputedReport[Facts]):
    """A report on tensors that move."""

    _moves: Mapping[str, Move]  # by tensor

    def __init__(self, mesh: Mesh, source: Invocation | None, hardware: Hardware | None) -> None:
        super().__init__(mesh, source)
        self.hardware = hardware
        if hardware:
            self.origin = Origin.estimated(mesh.size, str(hardware))

    @cached_property
    def seconds(self) -> float | None:
        """The estimated time of the reshards, one after another; None without `hardware`."""
        return sum(self._seconds) if self.hardware else None

    @cached_property
    def _seconds(self) -> list[float]:
        hardware = self.hardware
        return [move_seconds(move, hardware) for move in self._moves.values()] if hardware else []

    @property
    def _taking(self) -> str:
        """The end of a headline."""
        return f". That takes about {duration(self.seconds)}" if self.seconds else ""

    @cached_property
    def moved_bytes(self) -> int:
        """What all ranks together receive from other ranks."""
        return sum(move.moved_bytes for move in self._moves.values())

    @cached_property
    def reshards(self) -> pd.DataFrame:
        """[tensor, shape, source, target, pattern, moved_bytes, peak_bytes], a row a tensor.

        With `hardware` it also has `seconds`.
        """
        frame = reshards_frame(self._moves)
        return frame.assign(seconds=self._seconds) if self.hardware else frame

    @cached_property
    def loads(self) -> pd.DataFrame:
        """[rank, received_bytes, peak_bytes]. The peak has every tensor at its own peak."""
        return loads_frame(self._moves, self.mesh.size)

    @cached_property
    def traffic(self) -> pd.DataFrame:
        """[source, target, bytes] for each pair of ranks that has any."""
        return traffic_frame(traffic_table(self._moves.values(), self.mesh.size))

    def _compare(self, other: Self) -> Comparison:
        totals = self.moved_bytes, other.moved_bytes
        return compare_traffic(totals, (self.reshards, other.reshards), other.origin)
