"""Dumps that mislead if they are taken at their word: old ones, and gloo's after a timeout."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardviz.jobs.model.dump import DumpSummary, GroupRecord, RecordedOp
from shardviz.jobs.model.standing import JobGroup, Standings

_CLOCK_SLACK_NS = 60 * 10**9


def of_an_earlier_run(dumps: Mapping[int, DumpSummary]) -> list[int]:
    """A rank that dies writes nothing, so the file that an earlier run left in its place stays.

    Such a dump ended long before the others, and yet is ahead of them.
    """
    times = [dump.newest_ns for dump in dumps.values() if dump.newest_ns]
    if not times:
        return []
    patience = max(dump.timeout_ns for dump in dumps.values()) + _CLOCK_SLACK_NS
    before = statistics.median_high(times) - patience
    old = [rank for rank, dump in dumps.items() if 0 < dump.newest_ns < before]
    furthest: dict[str, int] = {}
    for rank in dumps.keys() - old if old else ():
        for name, record in dumps[rank].groups.items():
            if record.issued is not None:
                furthest[name] = max(furthest.get(name, 0), record.issued)
    return [
        rank
        for rank in old
        if any(
            (record.completed or 0) >= furthest[name] > 0
            for name, record in dumps[rank].groups.items()
            if name in furthest
        )
    ]


def renumbered(dumps: Mapping[int, DumpSummary]) -> dict[int, DumpSummary]:
    """Where messages count among a group's collectives, members give those different numbers.

    Their oldest unfinished ones are then taken to be the same, and the finished ones are dropped.
    """
    every = [(name, record) for dump in dumps.values() for name, record in dump.groups.items()]
    numbers = {(name, record.members): 0 for name, record in every if not record.is_numbered}
    if not numbers:
        return dict(dumps)
    for name, record in every:
        if (key := (name, record.members)) in numbers and record.oldest:
            numbers[key] = max(numbers[key], record.oldest.sequence)

    def alike(name: str, record: GroupRecord) -> GroupRecord:
        if (number := numbers.get((name, record.members))) is None:
            return record
        oldest = record.oldest and record.oldest._replace(sequence=number)
        issued = number if oldest else None
        return record._replace(issued=issued, finished=(), oldest=oldest, is_numbered=False)

    return {
        rank: replace(dump, groups={name: alike(name, one) for name, one in dump.groups.items()})
        for rank, dump in dumps.items()
    }


def ended_alone(job: Standings) -> Iterator[tuple[JobGroup, dict[int, RecordedOp]]]:
    """The collectives that gloo marks as finished on some members, though others never issued them.

    It marks one that failed in the same way. Counts that are scattered are those of a running job.
    """
    for group in job.groups:
        counts = {record.issued for record in group.records.values()} - {None}
        if len(counts) == 2 and (ops := _finished(job, group, min(one or 0 for one in counts) + 1)):
            yield group, ops


def _finished(job: Standings, group: JobGroup, sequence: int) -> dict[int, RecordedOp]:
    return {
        rank: op
        for rank, record in group.records.items()
        if job.dumps[rank].backend == "gloo"
        for op in record.finished
        if op.sequence == sequence
    }


def failed_on_gloo(job: Standings) -> list[tuple[int, RecordedOp]]:
    """By rank, the ops that look finished but must have failed."""
    failed: list[tuple[int, RecordedOp]] = []
    for _, ops in ended_alone(job):
        waited = ((job.dumps[rank], op) for rank, op in ops.items())
        if any(0 < 0.9 * dump.timeout_ns <= dump.written_ns - op.created_ns for dump, op in waited):
            failed += ops.items()
    for group in job.groups:
        last = max(record.issued or 0 for record in group.records.values())
        if (ops := _finished(job, group, last)) and group.first_mismatch(last):
            failed += ops.items()
    return failed


def reopened(dump: DumpSummary, op: RecordedOp) -> DumpSummary:
    """The dump as it was while its rank waited in that collective."""
    record = dump.groups[op.group]
    earlier = tuple(one for one in record.finished if one.sequence < op.sequence)
    if record.oldest and record.oldest.sequence < op.sequence:
        return dump
    groups = {**dump.groups, op.group: record._replace(oldest=op, finished=earlier)}
    return replace(dump, groups=groups, unfinished=dump.unfinished + 1)
