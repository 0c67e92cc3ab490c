"""The ranks' journals as one program."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardviz.programs import records
from shardviz.programs.lines import label, line_at
from shardviz.programs.pytorch import entries
from shardviz.programs.pytorch.entries import Issued, only
from shardviz.programs.pytorch.parting import Journals, by_channel
from shardviz.report import Finding
from shardviz.text import byte_size, counted, listed

_MEASURED = "Bytes are the least that each collective needs for the tensors that the ranks passed."
_COMPUTED = "Only rank 0 was traced; every other is taken to do as it does."


@dataclass
class _Row:
    """The same call in every group that makes it, as told by the lowest rank."""

    order: int
    rank: int
    call: Issued
    moved_bytes: int = 0


class Merger:
    """With `fake_size`, the one journal stands for so many ranks."""

    def __init__(self, journals: Journals, fake_size: int | None) -> None:
        self._journals, self._fake_size = journals, fake_size
        self._first_rank, self._first = next(iter(journals.items()))
        self._line = functools.cache(lambda place: line_at(*place))
        self._rows = self._merge()

    def program(self) -> records.Program:
        ops = only(entries.Ran, self._first)
        known = {one.op for one in ops}
        meshes = [axis for one in only(entries.Meshed, self._first) for axis in one.axes]
        return records.Program(
            framework="torch",
            mesh=dict(meshes) or {"world": self._fake_size or len(self._journals)},
            collectives=[self._collective(row, known) for row in self._rows],
            ops=[self._op(one) for one in ops],
            edges=list(self._edges(ops, known)),
            parameters=list(self._parameters()),
            round_trips=list(self._round_trips()),
            uneven_splits=[
                records.UnevenSplit(where=self._line(place), parts=parts, axes=axes, ways=ways)
                for place, parts, axes, ways in self._distinct(entries.Uneven)
            ],
            findings=list(self._findings()),
            caveat=_COMPUTED if self._fake_size else _MEASURED,
        )

    def _distinct(self, kind: Any) -> list[Any]:
        return list(dict.fromkeys(e for one in self._journals.values() for e in only(kind, one)))

    def _merge(self) -> list[_Row]:
        turns: dict[tuple[int, int], tuple[Any, ...]] = {}
        for rank, journal in self._journals.items():
            seen: Counter[tuple[Any, ...]] = Counter()
            for order, call in enumerate(only(Issued, journal)):
                alike = call.kind, call.site, call.axes, call.cause, call.group_size
                seen[alike] += 1
                turns[rank, order] = *alike, seen[alike]
        rows: dict[tuple[Any, ...], _Row] = {}
        for members in self._meetings():
            rank, order, call = members[0]
            moved = sum(one.group_bytes for *_, one in members) // len(members)
            if self._fake_size:
                moved = moved * self._fake_size // (1 if call.kind == "send" else call.group_size)
            row = rows.setdefault(turns[rank, order], _Row(order, rank, call))
            row.moved_bytes += moved
            if rank < row.rank:
                row.order, row.rank, row.call = order, rank, call
        return sorted(rows.values(), key=lambda row: (row.order, row.rank))

    def _meetings(self) -> Iterator[list[tuple[int, int, Issued]]]:
        """The (rank, order, call) of the members of each collective. A send meets alone."""
        for channel, made in by_channel(self._journals).items():
            is_alone = channel is None or channel.name == "pair"
            meetings: dict[tuple[Any, ...], list[tuple[int, int, Issued]]] = {}
            for rank, calls in made.items():
                for index, (order, call) in enumerate(calls):
                    key = index, rank if is_alone else call.signature
                    meetings.setdefault(key, []).append((rank, order, call))
            yield from meetings.values()

    def _collective(self, row: _Row, known_ops: set[int]) -> records.Collective:
        call, note = row.call, ""
        if call.stands_for_all_to_all:
            moved = byte_size(row.moved_bytes / call.group_size)
            note = f"On GPUs this is an all_to_all that moves {moved}."
        elif call.kind == "recv":
            note = "Its bytes are counted with the send."
        return records.Collective(
            kind=call.kind,
            moved_bytes=row.moved_bytes,
            where=self._line(call.site.place),
            axes=call.axes,
            group_size=call.group_size,
            phase=call.site.phase,
            implicit=call.implicit,
            op=call.op if row.rank == self._first_rank and call.op in known_ops else None,
            cause=call.cause,
            module=call.site.module,
            shape=call.tensor.shape,
            dtype=call.tensor.dtype,
            before=call.tensor.placements,
            after=call.after,
            note=note,
        )

    def _op(self, ran: entries.Ran) -> records.Op:
        return records.Op(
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

    def _own_rows(self) -> list[_Row]:
        return [row for row in self._rows if row.rank == self._first_rank]

    def _edges(self, ops: Sequence[entries.Ran], known: set[int]) -> Iterator[records.Edge]:
        moved: Counter[tuple[int, int | None]] = Counter()
        for row in self._own_rows():
            moved[row.call.op, row.call.source] += row.moved_bytes
        for ran in ops:
            for source, size in ran.inputs:
                if source in known:
                    yield records.Edge(source, ran.op, size, moved[ran.op, source])

    def _parameters(self) -> Iterator[records.Parameter]:
        """Ranks of a pipeline hold different parameters, maybe under the same names."""
        tiles: dict[tuple[str, int, entries.Facts], list[int]] = {}
        for index, journal in enumerate(self._journals.values()):
            seen: Counter[str] = Counter()
            for name, tensor in only(entries.Held, journal):
                seen[name] += 1
                key = name, seen[name], tensor._replace(tile_bytes=0)
                tiles.setdefault(key, [0] * len(self._journals))[index] = tensor.tile_bytes
        for (name, turn, tensor), by_rank in tiles.items():
            yield records.Parameter(
                name=name if turn == 1 else f"{name}#{turn}",
                shape=tensor.shape,
                dtype=tensor.dtype,
                sharding=tensor.placements,
                bytes=tensor.bytes,
                tile_bytes=by_rank[0] if self._fake_size else by_rank,
            )

    def _round_trips(self) -> Iterator[records.RoundTrip]:
        costs: Counter[int | None] = Counter()
        for row in self._own_rows():
            costs[row.call.reshard] += row.moved_bytes
        for trip in only(entries.Undid, self._first):
            if moved := sum(costs[number] for number in trip.reshards):
                out, back = self._line(trip.out), self._line(trip.back)
                yield records.RoundTrip(
                    out=out, back=back, home=trip.home, away=trip.away, moved_bytes=moved
                )

    def _findings(self) -> Iterator[Finding]:
        if rows := [row for row in self._rows if row.call.stands_for_all_to_all]:
            here = sum(row.moved_bytes for row in rows)
            there = sum(row.moved_bytes / row.call.group_size for row in rows)
            yield Finding(
                "cpu-all-to-all",
                "info",
                f"A CPU mesh runs {counted(len(rows), 'all_to_all')} as all_gather, at "
                f"{self._places([row.call.site.place for row in rows])}. "
                f"GPUs would move {byte_size(there)} there, not {byte_size(here)}.",
            )
        if assumed := self._distinct(entries.Assumed):
            yield Finding(
                "value-assumed",
                "info",
                f"Tensors have no values in a computed world, so those read at "
                f"{self._places([one.place for one in assumed])} were taken to be 1, or False. "
                "If a branch or a size depends on them, trace on real ranks.",
            )

    def _places(self, places: Sequence[entries.Place]) -> str:
        return listed(dict.fromkeys(label(self._line(place)) for place in places), 3)
