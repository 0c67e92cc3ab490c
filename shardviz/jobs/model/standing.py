"""Where each rank stands in each group, and so who has arrived at an op and who has not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shardviz.comm.group import Group
from shardviz.comm.kinds import Kind
from shardviz.comm.mismatch import Mismatch, mismatches
from shardviz.jobs.model.dump import DumpSummary, GroupRecord, RecordedOp
from shardviz.jobs.model.names import SYNCHRONIZING, group_label

# The root of small broadcasts can run a few ahead of the ranks that have not issued them.
_MOST_AHEAD = 16


@dataclass(eq=False)
class JobGroup:
    """A process group, from the dumps of all its members."""

    name: str
    description: str
    members: Sequence[int]
    is_listed: bool  # if not, its members are only the ranks that were seen to use it
    records: dict[int, GroupRecord]  # of every member that has a dump

    @property
    def label(self) -> str:
        return group_label(self.name, self.description)

    @property
    def is_numbered(self) -> bool:
        return all(record.is_numbered for record in self.records.values())

    @cached_property
    def furthest(self) -> int:
        """The last collective that any member has completed."""
        return max((record.completed or 0 for record in self.records.values()), default=0)

    @cached_property
    def entered_by_all(self) -> int:
        """The last collective that every member must have issued, since one has completed it."""
        done = (op for record in self.records.values() for op in record.finished)
        known = max((op.sequence for op in done if op.kind in SYNCHRONIZING), default=0)
        return max(known, self.furthest - _MOST_AHEAD) if self.is_numbered else 0

    def first_mismatch(self, sequence: int | None = None) -> Mismatch | None:
        """In one collective, or else among all that the summaries keep."""
        group = Group(self.members, self.name)
        by_sequence: dict[int, dict[int, RecordedOp]] = defaultdict(dict)
        for rank, record in self.records.items():
            for op in filter(None, (*record.finished, record.oldest)):
                if sequence in (None, op.sequence):
                    by_sequence[op.sequence][rank] = op
        for _, ops in sorted(by_sequence.items()):
            if len({(op.kind, op.sizes, op.dtypes) for op in ops.values()}) > 1 and (
                found := mismatches({rank: [op.call(group)] for rank, op in ops.items()})
            ):
                return found[0]
        return None


@dataclass(eq=False)
class Meeting:
    """An op that is some rank's oldest unfinished one, and where its other members are."""

    group: JobGroup
    op: RecordedOp
    waiting: list[int] = field(default_factory=list)  # it is their oldest
    queued: list[int] = field(default_factory=list)  # they have issued it, behind an older op
    absent: list[int] = field(default_factory=list)  # they have not issued it
    passed: list[int] = field(default_factory=list)  # they have completed it
    missing: list[int] = field(default_factory=list)  # they have no dump
    disputed: dict[int, RecordedOp] = field(default_factory=dict)  # messages whose ends differ
    is_exact: bool = True  # if not, an absent rank may in truth have passed

    @property
    def label(self) -> str:
        return f"{self.op.kind} #{self.op.sequence} of {self.group.label}"


class Standings:
    """Every group of a job, and every op in which a rank waits."""

    def __init__(
        self, dumps: Mapping[int, DumpSummary], world_size: int, given: Mapping[str, Sequence[int]]
    ) -> None:
        self.dumps = dumps
        self.world_size = world_size
        self.missing = [rank for rank in range(world_size) if rank not in dumps]
        self.oldest = {rank: op for rank, dump in dumps.items() if (op := dump.oldest)}
        self._group_of: dict[tuple[int, str], JobGroup] = {}
        self.groups = [*self._find_groups(given)]
        self.meetings = [*self._find_meetings()]
        self.meeting_of = {rank: one for one in self.meetings for rank in one.waiting}

    def group_of(self, rank: int, op: RecordedOp) -> JobGroup:
        return self._group_of[rank, op.group]

    def _find_groups(self, given: Mapping[str, Sequence[int]]) -> Iterator[JobGroup]:
        # Groups that were split from one parent can share a name.
        found: dict[tuple[str, Sequence[int] | None], dict[int, GroupRecord]] = defaultdict(dict)
        for rank, dump in self.dumps.items():
            for name, record in dump.groups.items():
                found[name, record.members][rank] = record
        for (name, listed), records in found.items():
            description = next(iter(records.values())).description
            is_world = description == "default_pg" or (name == "0" and not description)
            members = listed or given.get(name) or (range(self.world_size) if is_world else None)
            group = JobGroup(name, description, members or sorted(records), bool(members), {})
            peer = next((r for r, one in records.items() if one.issued is not None), None)
            for rank in {*records, *(rank for rank in group.members if rank in self.dumps)}:
                own = records.get(rank) or GroupRecord(description, listed, None)
                group.records[rank] = self._with_count(rank, own, peer, records)
            self._group_of |= {(rank, name): group for rank in records}
            yield group

    def _with_count(
        self, rank: int, own: GroupRecord, peer: int | None, records: Mapping[int, GroupRecord]
    ) -> GroupRecord:
        """Where a rank's entries do not tell how far it is in a group, `pg_status` may."""
        dump = self.dumps[rank]
        if not own.is_numbered:
            return own
        if own.issued is None and dump.is_whole:
            return own._replace(issued=0)
        local_id = own.local_id
        if local_id is None and peer is not None:
            # Ranks that made the same groups number them alike.
            is_alike = dump.enqueued.keys() == self.dumps[peer].enqueued.keys()
            is_free = all(one.local_id != records[peer].local_id for one in dump.groups.values())
            local_id = records[peer].local_id if is_alike and is_free else None
        is_mixed = own.has_messages or (peer is not None and records[peer].has_messages)
        if is_mixed or local_id not in dump.enqueued:
            return own
        # An op is counted just before it is recorded, so entries know better.
        if own.issued is not None and (own.oldest or own.finished):
            return own
        return own._replace(issued=dump.enqueued[local_id])

    def _find_meetings(self) -> Iterator[Meeting]:
        collectives, placed = set(), set()
        for rank, op in self.oldest.items():
            group = self.group_of(rank, op)
            if op.is_message:
                if rank not in placed:
                    meeting = self._messages(rank, group)
                    placed.update(meeting.waiting)
                    yield meeting
            elif (group, op.sequence) not in collectives:
                collectives.add((group, op.sequence))
                yield self.collective(op, group)

    def collective(self, op: RecordedOp, group: JobGroup) -> Meeting:
        meeting = Meeting(group, op)
        meeting.missing = [rank for rank in group.members if rank not in self.dumps]
        for rank, record in sorted(group.records.items()):
            if (record.issued or 0) < op.sequence:
                meeting.absent.append(rank)
                meeting.is_exact &= record.issued is not None
            elif (record.completed or 0) >= op.sequence:
                meeting.passed.append(rank)
            elif self.oldest[rank] is record.oldest and record.op(op.sequence):
                meeting.waiting.append(rank)
            else:
                meeting.queued.append(rank)
        return meeting

    def _messages(self, first: int, group: JobGroup) -> Meeting:
        """A batch of sends and receives ends as one, so batches that meet are one op."""
        meeting = Meeting(group, self.oldest[first], waiting=[first])
        joined = {first}
        for rank in meeting.waiting:
            for op in self._oldest_batch(rank):
                members = group.members
                if not (group.is_listed and op.peer in range(len(members)) and rank in members):
                    meeting.is_exact = False
                elif (
                    peer := self._place_peer(meeting, rank, op)
                ) is not None and peer not in joined:
                    joined.add(peer)
                    meeting.waiting.append(peer)
        meeting.waiting.sort()
        for ranks in (meeting.absent, meeting.queued, meeting.passed, meeting.missing):
            ranks[:] = sorted(set(ranks))
        return meeting

    def _oldest_batch(self, rank: int) -> list[RecordedOp]:
        oldest = self.oldest[rank]
        messages = self.dumps[rank].groups[oldest.group].messages if oldest.is_message else ()
        return [op for op in messages if op.sequence == oldest.sequence]

    def _place_peer(self, meeting: Meeting, rank: int, op: RecordedOp) -> int | None:
        """Note where a message's other end is. Returns that rank, if it too waits there."""
        group = meeting.group
        peer = group.members[op.peer or 0]
        if peer not in group.records:
            meeting.missing.append(peer)
            return None
        record = group.records[peer]
        route = (str(Kind.RECV if op.kind == Kind.SEND else Kind.SEND), group.members.index(rank))
        other = next((one for one in record.messages if (one.kind, one.peer) == route), None)
        # Sequence numbers count a rank's messages with all its peers, so they pair nothing.
        if op.turn is None or record.totals is None:
            meeting.is_exact = False
        elif op.turn <= (other.turn - 1 if other and other.turn else record.totals.get(route, 0)):
            meeting.passed.append(peer)
            return None
        if other is None:
            meeting.absent.append(peer)
            return None
        if other not in self._oldest_batch(peer):
            meeting.queued.append(peer)
            return None
        if (op.sizes, op.dtypes) != (other.sizes, other.dtypes):
            meeting.disputed |= {rank: op, peer: other}
        return peer

    @cached_property
    def outdated(self) -> frozenset[int]:
        """The ranks that went on after their dump: a peer completed an op that they lack."""
        return frozenset(
            rank
            for group in self.groups
            for rank, record in group.records.items()
            if record.issued is not None and record.issued < group.entered_by_all
        )
