"""From the summaries of a job's dumps to the facts and frames of its report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from shardviz.jobs.model.dump import DumpSummary
from shardviz.jobs.model.moments import ended_alone, failed_on_gloo, renumbered, reopened
from shardviz.jobs.model.names import some_ranks
from shardviz.jobs.model.sources import RankFiles
from shardviz.jobs.model.standing import Meeting, Standings
from shardviz.jobs.model.waits import Diagnosis, HangCause, diagnose, disagreement
from shardviz.jobs.report.facts import HangFacts
from shardviz.jobs.report.files import left_out_frame, path_text

_BRIEF_NS = 5 * 10**9
_OP = ["group", "op", "sequence", "where"]


def hang_results(
    files: RankFiles[DumpSummary],
    world_size: int,
    groups: Mapping[str, Sequence[int]],
    *,
    is_world_given: bool,
) -> tuple[HangFacts, dict[str, pd.DataFrame]]:
    dumps = renumbered(files.summaries)
    job = Standings(dumps, world_size, groups)
    if failed := failed_on_gloo(job):
        for rank, op in failed:
            dumps[rank] = reopened(dumps[rank], op)
        job = Standings(dumps, world_size, groups)
    diagnosis = diagnose(job)
    if not diagnosis.causes:
        diagnosis = replace(diagnosis, causes=[*_left_early(job)])
    ages = [dumps[rank].written_ns - op.created_ns for rank, op in job.oldest.items()]
    facts = HangFacts(
        culprits=sorted({rank for cause in diagnosis.causes for rank in cause.culprits}),
        missing=job.missing,
        backend=max(dump.backend for dump in dumps.values()),
        entries=sum(dump.entries for dump in dumps.values()),
        has_frames=any(dump.has_frames for dump in dumps.values()),
        is_world_known=is_world_given
        or any(one.world_size == world_size for one in dumps.values()),
        unlisted_groups=sorted({m.group.label for m in job.meetings if not m.group.is_listed}),
        timed_out=sorted({rank for rank, _ in failed}),
        is_brief=not failed and 0 <= max(ages, default=-1) < _BRIEF_NS,
        outdated=sorted(job.outdated),
        earlier_mismatches=[*_earlier_mismatches(job, diagnosis)],
    )
    meetings = sorted(job.meetings, key=lambda one: (_distance(one, diagnosis), one.waiting[:1]))
    return facts, {
        "waits": _waits(job, diagnosis, meetings),
        "causes": _causes(job, diagnosis),
        "ranks": _ranks(job, diagnosis, meetings, files.paths),
        "standings": _standings(job),
        "left_out": left_out_frame(files.left_out),
    }


def _left_early(job: Standings) -> Iterator[HangCause]:
    for group, ops in ended_alone(job):
        meeting = job.collective(next(iter(ops.values())), group)
        evidence = (
            f"{meeting.label} ended on {some_ranks(ops)} without {some_ranks(meeting.absent)}. "
            "gloo marks an op that failed as finished, so either those left the job, or their "
            "dumps are older"
        )
        yield HangCause("undecided", meeting.absent, meeting, evidence)


def _earlier_mismatches(job: Standings, diagnosis: Diagnosis) -> Iterator[str]:
    named = {(cause.meeting.group, cause.meeting.op.sequence) for cause in diagnosis.causes}
    for group in job.groups:
        if (found := group.first_mismatch()) and (group, found.sequence) not in named:
            yield f"At #{found.sequence} of {group.label}, {disagreement(found.signatures)}"


def _distance(meeting: Meeting, diagnosis: Diagnosis) -> float:
    known = (diagnosis.distance.get(rank, float("inf")) for rank in meeting.waiting)
    return min(known, default=float("inf"))


def _op_cells(job: Standings, meeting: Meeting, ranks: Sequence[int] = ()) -> list[Any]:
    """Members may call one collective from different lines; those of `ranks` come first."""
    own = (job.oldest[rank] for rank in ranks if job.meeting_of.get(rank) is meeting)
    op = next(own, meeting.op)
    return [meeting.group.label, op.kind, op.sequence, op.where]


def _waits(job: Standings, diagnosis: Diagnosis, meetings: Sequence[Meeting]) -> pd.DataFrame:
    rows = []
    for meeting in meetings:
        awaited = diagnosis.waits_for.get(meeting, [])
        # In a mismatch, the ranks that are waited for are in the op too.
        waiting = sorted(set(meeting.waiting).difference(awaited)) or meeting.waiting
        rows.append([waiting, *_op_cells(job, meeting, waiting), awaited])
    return pd.DataFrame(rows, columns=["ranks", *_OP, "waits_for"])


def _causes(job: Standings, diagnosis: Diagnosis) -> pd.DataFrame:
    rows = [
        [one.kind, [*one.ranks], *_op_cells(job, one.meeting, one.ranks), one.evidence, one.doubt]
        for one in diagnosis.causes
    ]
    return pd.DataFrame(rows, columns=["cause", "ranks", *_OP, "evidence", "doubt"])


def _ranks(
    job: Standings, diagnosis: Diagnosis, meetings: Sequence[Meeting], paths: Mapping[int, str]
) -> pd.DataFrame:
    wait_of = {meeting: at for at, meeting in enumerate(meetings)}
    cause_of = {rank: cause for cause in diagnosis.causes[::-1] for rank in cause.ranks}
    rows = []
    for rank in range(job.world_size):
        dump, op, cause = job.dumps.get(rank), job.oldest.get(rank), cause_of.get(rank)
        meeting = job.meeting_of.get(rank) or diagnosis.excused.get(rank)
        state = "no dump" if not dump else "waiting" if op else "idle"
        if cause:
            state = "culprit" if cause.culprits else "suspect"
        shown = op or (dump and dump.last_finished)
        cells = (
            [job.group_of(rank, shown).label, shown.kind, shown.sequence, shown.where]
            if shown
            else ["", "", None, ""]
        )
        rows.append(
            [
                *(rank, state, cause.kind if cause else "", *cells),
                dump.unfinished if dump else None,
                wait_of[meeting] if meeting else None,
                diagnosis.distance.get(rank, 0 if cause else None),
                path_text(paths.get(rank, "")),
            ]
        )
    counts = ["unfinished", "wait", "distance"]
    frame = pd.DataFrame(rows, columns=["rank", "state", "cause", *_OP, *counts, "file"])
    return frame.astype(dict.fromkeys(["sequence", *counts], "Int64"))


def _standings(job: Standings) -> pd.DataFrame:
    rows = [
        (label, rank, record.completed, record.issued)
        for group in job.groups
        if (label := group.label)
        for rank, record in sorted(group.records.items())
    ]
    frame = pd.DataFrame(rows, columns=["group", "rank", "completed", "issued"])
    return frame.astype({"group": str, "rank": int, "completed": "Int64", "issued": "Int64"})
