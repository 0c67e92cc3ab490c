"""The ranks' journals as one program."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardviz.comm.group import Group, Groups
from shardviz.comm.kinds import Kind
from shardviz.comm.mismatch import matched
from shardviz.programs.model.lines import line_at, places
from shardviz.programs.model.program import (
    Collective,
    Edge,
    Op,
    Parameter,
    Program,
    RoundTrip,
    UnevenSplit,
)
from shardviz.programs.torch.journal import (
    AssumedEntry,
    CallEntry,
    Journals,
    MeshEntry,
    OpEntry,
    ParameterEntry,
    Place,
    RoundTripEntry,
    TensorInfo,
    UnevenEntry,
    only,
)
from shardviz.report import Finding
from shardviz.text import byte_size, counted

_MEASURED = "Bytes are the least that each collective needs for the tensors that the ranks passed."
_COMPUTED = "Only rank 0 was traced; every other is taken to do as it does."


@dataclass
class _MergedCall:
    """The same call in every group that makes it, as told by the lowest rank."""

    order: int
    rank: int
    entry: CallEntry
    moved_bytes: int = 0
    groups: set[Group] = field(default_factory=set)


def _side_by_side(groups: frozenset[Group]) -> Groups:
    return Groups.of(sorted(tuple(group.members) for group in groups))


class JournalMerger:
    """With `fake_size`, the one journal stands for so many ranks."""

    def __init__(self, journals: Journals, fake_size: int | None) -> None:
        self._journals, self._fake_size = journals, fake_size
        self._first_rank, self._first = next(iter(journals.items()))
        self._line = functools.cache(lambda place: line_at(*place))
        self._groups = functools.cache(_side_by_side)
        self._rows = self._merge()

    def program(self) -> Program:
        ops = only(OpEntry, self._first)
        known = {one.op for one in ops}
        meshes = [axis for one in only(MeshEntry, self._first) for axis in one.axes]
        return Program(
            framework="torch",
            mesh=dict(meshes) or {"world": self._fake_size or len(self._journals)},
            collectives=[self._collective(row, known) for row in self._rows],
            ops=[self._op(one) for one in ops],
            edges=list(self._edges(ops, known)),
            parameters=list(self._parameters()),
            round_trips=list(self._round_trips()),
            uneven_splits=[
                UnevenSplit(where=self._line(place), parts=parts, axes=axes, ways=ways)
                for place, parts, axes, ways in self._distinct(UnevenEntry)
            ],
            findings=list(self._findings()),
            caveat=_COMPUTED if self._fake_size else _MEASURED,
        )

    def _distinct(self, kind: Any) -> list[Any]:
        return list(dict.fromkeys(e for one in self._journals.values() for e in only(kind, one)))

    def _merge(self) -> list[_MergedCall]:
        issued = {rank: only(CallEntry, journal) for rank, journal in self._journals.items()}
        turns: dict[tuple[int, int], tuple[Any, ...]] = {}
        for rank, own in issued.items():
            seen: Counter[tuple[Any, ...]] = Counter()
            for order, entry in enumerate(own):
                alike = entry.call.kind, entry.site, entry.axes, entry.cause, entry.group_size
                seen[alike] += 1
                turns[rank, order] = *alike, seen[alike]
        rows: dict[tuple[Any, ...], _MergedCall] = {}
        for members in matched({rank: [one.call for one in own] for rank, own in issued.items()}):
            rank, order = next(iter(members.items()))
            entry = issued[rank][order]
            moved = sum(issued[one][at].group_bytes for one, at in members.items()) // len(members)
            if self._fake_size:
                members_each = 1 if entry.call.kind == Kind.SEND else entry.group_size
                moved = moved * self._fake_size // members_each
            row = rows.setdefault(turns[rank, order], _MergedCall(order, rank, entry))
            row.moved_bytes += moved
            row.groups.update([entry.call.group] if entry.call.group else [])
            if rank < row.rank:
                row.order, row.rank, row.entry = order, rank, entry
        return sorted(rows.values(), key=lambda row: (row.order, row.rank))

    def _collective(self, row: _MergedCall, known_ops: set[int]) -> Collective:
        entry, note = row.entry, ""
        if entry.stands_for_all_to_all:
            moved = byte_size(row.moved_bytes / entry.group_size)
            note = f"On GPUs this is an all_to_all that moves {moved}."
        elif entry.call.kind == Kind.RECV:
            note = "Its bytes are counted with the send."
        return Collective(
            kind=entry.call.kind,
            moved_bytes=row.moved_bytes,
            where=self._line(entry.site.place),
            axes=entry.axes,
            group_size=entry.group_size,
            groups=self._groups(frozenset(row.groups)),
            phase=entry.site.phase,
            implicit=entry.implicit,
            op=entry.op if row.rank == self._first_rank and entry.op in known_ops else None,
            cause=entry.cause,
            module=entry.site.module,
            shape=entry.tensor.shape,
            dtype=entry.tensor.dtype,
            before=entry.tensor.placements,
            after=entry.after,
            note=note,
        )

    def _op(self, ran: OpEntry) -> Op:
        return Op(
            id=ran.op,
            name=ran.name,
            where=self._line(ran.site.place),
            phase=ran.site.phase,
            module=ran.site.module,
            shape=ran.result.shape,
            dtype=ran.result.dtype,
            sharding=ran.result.placements,
            bytes=ran.result.bytes,
            tile_bytes=ran.result.tile_bytes,
        )

    def _own_rows(self) -> list[_MergedCall]:
        return [row for row in self._rows if row.rank == self._first_rank]

    def _edges(self, ops: Sequence[OpEntry], known: set[int]) -> Iterator[Edge]:
        moved: Counter[tuple[int, int | None]] = Counter()
        for row in self._own_rows():
            moved[row.entry.op, row.entry.source] += row.moved_bytes
        for ran in ops:
            for source, size in ran.inputs:
                if source in known:
                    yield Edge(source, ran.op, size, moved[ran.op, source])

    def _parameters(self) -> Iterator[Parameter]:
        """Ranks of a pipeline hold different parameters, maybe under the same names."""
        tiles: dict[tuple[str, int, TensorInfo], list[int]] = {}
        for index, journal in enumerate(self._journals.values()):
            seen: Counter[str] = Counter()
            for name, tensor in only(ParameterEntry, journal):
                seen[name] += 1
                key = name, seen[name], tensor._replace(tile_bytes=0)
                tiles.setdefault(key, [0] * len(self._journals))[index] = tensor.tile_bytes
        for (name, turn, tensor), by_rank in tiles.items():
            yield Parameter(
                name=name if turn == 1 else f"{name}#{turn}",
                shape=tensor.shape,
                dtype=tensor.dtype,
                sharding=tensor.placements,
                bytes=tensor.bytes,
                tile_bytes=by_rank[0] if self._fake_size else by_rank,
            )

    def _round_trips(self) -> Iterator[RoundTrip]:
        costs: Counter[int | None] = Counter()
        for row in self._own_rows():
            costs[row.entry.reshard] += row.moved_bytes
        for trip in only(RoundTripEntry, self._first):
            if moved := sum(costs[number] for number in trip.reshards):
                out, back = self._line(trip.out), self._line(trip.back)
                yield RoundTrip(
                    out=out, back=back, home=trip.home, away=trip.away, moved_bytes=moved
                )

    def _findings(self) -> Iterator[Finding]:
        if rows := [row for row in self._rows if row.entry.stands_for_all_to_all]:
            here = sum(row.moved_bytes for row in rows)
            there = sum(row.moved_bytes / row.entry.group_size for row in rows)
            yield Finding(
                "cpu-all-to-all",
                "info",
                f"A CPU mesh runs {counted(len(rows), 'all_to_all')} as all_gather, at "
                f"{self._places([row.entry.site.place for row in rows])}. "
                f"GPUs would move {byte_size(there)} there, not {byte_size(here)}.",
            )
        if assumed := self._distinct(AssumedEntry):
            yield Finding(
                "value-assumed",
                "info",
                f"Tensors have no values in a computed world, so those read at "
                f"{self._places([one.place for one in assumed])} were taken to be 1, or False. "
                "If a branch or a size depends on them, trace on real ranks.",
            )

    def _places(self, found: Sequence[Place]) -> str:
        return places(map(self._line, found))
