"""What one rank's flight-recorder dump is reduced to: where it stands in each of its groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardviz.comm.group import Group
from shardviz.comm.mismatch import Call
from shardviz.jobs.model.names import MESSAGES


class RecordedOp(NamedTuple):
    record: int  # its place among all of the rank's ops
    group: str  # the group's name
    sequence: int  # among the group's collectives, or for a message among its messages
    kind: str
    sizes: tuple[int, ...] = ()  # in elements; for an all-to-all, those sent and those expected
    dtypes: tuple[str, ...] = ()
    has_started: bool = False  # which a device tells only with timing on
    where: str = ""
    created_ns: int = 0
    peer: int | None = None  # of a message, as a rank of the group
    turn: int | None = None  # among the messages to or from that peer, if the buffer has them all

    @property
    def is_message(self) -> bool:
        return self.kind in MESSAGES

    def call(self, group: Group) -> Call:
        return Call(self.kind, group, self.sequence, self.sizes, self.dtypes)


class GroupRecord(NamedTuple):
    """One rank's ops in one group."""

    description: str
    members: Sequence[int] | None  # gloo lists none
    local_id: int | None  # the rank's own key for the group in `pg_status`
    issued: int | None = None  # the last collective that it enqueued, if that is known
    finished: tuple[RecordedOp, ...] = ()  # the last few collectives before `oldest`
    oldest: RecordedOp | None = None  # unfinished collective
    messages: tuple[RecordedOp, ...] = ()  # the oldest unfinished of each kind with each peer
    has_messages: bool = False  # then `pg_status` mixes two kinds of sequence number
    totals: Mapping[tuple[str, int], int] | None = None  # of messages by kind and peer, if whole
    is_numbered: bool = True  # as its peers' are; old versions count messages among collectives

    @property
    def completed(self) -> int | None:
        return self.oldest.sequence - 1 if self.oldest else self.issued

    def op(self, sequence: int) -> RecordedOp | None:
        known = (self.oldest, *self.finished)
        return next((op for op in known if op and op.sequence == sequence), None)


@dataclass(frozen=True)
class DumpSummary:
    backend: str
    groups: dict[str, GroupRecord]  # by name
    enqueued: dict[int, int]  # by local id, from `pg_status`
    world_size: int  # the least that its rank lists allow
    entries: int
    unfinished: int
    is_whole: bool  # it holds every op since the job began
    newest_ns: int
    written_ns: int  # the file's own time, which a copy can only make later
    timeout_ns: int
    has_frames: bool
    may_lack_ops: bool  # it lists none, though `pg_status` counts some as unfinished

    def pending(self) -> Iterator[RecordedOp]:
        """The unfinished ops that the summary keeps."""
        for record in self.groups.values():
            yield from filter(None, (record.oldest, *record.messages))

    @property
    def oldest(self) -> RecordedOp | None:
        return min(self.pending(), key=lambda op: op.record, default=None)

    @property
    def has_lost_a_group(self) -> bool:
        """Whether it has used a group of which no entry is left."""
        return not self.enqueued.keys() <= {record.local_id for record in self.groups.values()}

    @property
    def last_finished(self) -> RecordedOp | None:
        lasts = (record.finished[-1] for record in self.groups.values() if record.finished)
        return max(lasts, key=lambda op: op.record, default=None)
