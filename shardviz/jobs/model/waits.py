"""Who waits for whom, and what stands at the end of the arrows.

An arrow leads from each rank to its oldest unfinished op, and from that op to the members that have
not reached it. Ranks and ops with no way on are the causes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import networkx as nx

from shardviz.comm.kinds import Kind
from shardviz.jobs.model.dump import RecordedOp
from shardviz.jobs.model.names import SYNCHRONIZING, some_ranks
from shardviz.jobs.model.standing import Meeting, Standings
from shardviz.text import listed

CauseKind = Literal["host", "device", "died", "mismatch", "deadlock", "network", "undecided"]
_Vertex = int | Meeting


@dataclass(frozen=True)
class HangCause:
    kind: CauseKind
    ranks: Sequence[int]  # the culprits; for "undecided", the suspects
    meeting: Meeting  # where it shows
    evidence: str
    doubt: str = ""  # what it assumes, if it is not certain

    @property
    def culprits(self) -> Sequence[int]:
        return () if self.kind == "undecided" else self.ranks


@dataclass(frozen=True)
class Diagnosis:
    causes: list[HangCause]
    waits_for: dict[Meeting, list[int]]
    excused: dict[int, Meeting]  # ranks with no dump, by the op in which they too must be waiting
    distance: dict[int, int]  # of each rank from a cause, in arrows


def diagnose(job: Standings) -> Diagnosis:
    return _WaitGraph(job).diagnosis()


class _WaitGraph:
    def __init__(self, job: Standings) -> None:
        self.job = job
        self.graph = nx.DiGraph()
        self.ends: dict[_Vertex, HangCause] = {}
        self.guessed: set[Meeting] = set()  # their arrows lead to ranks that may not be members
        self.excused: dict[int, Meeting] = {}
        self._passed: dict[Meeting, HangCause] = {}
        self._meetings: dict[tuple[object, int], Meeting] = {}

    def diagnosis(self) -> Diagnosis:
        job = self.job
        unexplained = [meeting for meeting in job.meetings if not self._follow(meeting)]
        for rank, meeting in job.meeting_of.items():
            if rank not in self.ends and (cause := self._left_behind(rank)):
                self.ends[rank] = cause
            if rank not in self.ends and rank not in job.outdated:
                self.graph.add_edge(rank, meeting)
        for meeting in unexplained:
            self.graph.add_edges_from((meeting, rank) for rank in meeting.missing)
        self._guess_members([one for one in unexplained if self._is_open(one) and not one.missing])
        self._excuse_missing()
        causes = [cause for part in self._last_parts() if (cause := self._cause(part))]
        if any(cause.culprits and cause.kind != "died" for cause in causes):
            causes = [_only_suspected(one) if one.kind == "died" else one for one in causes]
        causes = [*map(_with_numbering_doubt, self._merged(causes))]
        distances = self._distances(causes)
        waits_for = {one: sorted(self.graph[one]) for one in job.meetings if one in self.graph}
        return Diagnosis(causes, waits_for, self.excused, distances)

    def _is_open(self, meeting: Meeting) -> bool:
        return any(self.graph.has_edge(rank, meeting) for rank in meeting.waiting)

    def _follow(self, meeting: Meeting) -> bool:
        """Draw an op's arrows to ranks that have dumps. Returns whether that explains its wait."""
        if cause := self._mismatch(meeting):
            self.ends[meeting] = cause
            return True
        behind = [*meeting.absent, *meeting.queued]
        if meeting.passed and not behind and not meeting.missing:
            for rank in meeting.waiting:
                self.ends[rank] = self._passed_by(rank, meeting)
            return True
        if meeting.passed and not behind and meeting.op.kind in SYNCHRONIZING:
            evidence = (
                f"{meeting.label} ended on {some_ranks(meeting.passed)} but not on "
                f"{some_ranks(meeting.waiting)}. Either a device is stuck there, or "
                f"{some_ranks(meeting.missing)}, with no dump, died in the middle of it"
            )
            suspects = sorted([*meeting.waiting, *meeting.missing])
            self.ends[meeting] = HangCause("undecided", suspects, meeting, evidence)
            return True
        ops = {rank: self.job.oldest[rank] for rank in meeting.waiting}
        if started := [rank for rank, op in ops.items() if op.has_started]:
            evidence = (
                f"has enqueued {meeting.label} but not started it, unlike {some_ranks(started)}"
            )
            for rank in ops.keys() - set(started):
                self.ends[rank] = HangCause("device", [rank], meeting, evidence)
                behind.append(rank)
        self.graph.add_edges_from((meeting, rank) for rank in behind)
        return bool(behind)

    def _mismatch(self, meeting: Meeting) -> HangCause | None:
        op, ops = meeting.op, {rank: self.job.oldest[rank] for rank in meeting.waiting}
        signatures = {}
        if op.is_message:
            signatures = {rank: _message_in_words(one) for rank, one in meeting.disputed.items()}
        elif found := meeting.group.first_mismatch(op.sequence):
            signatures = found.signatures
        elif op.kind == Kind.ALL_TO_ALL and len(ops) == len(meeting.group.members):
            sent, expected = map(sum, zip(*(one.sizes for one in ops.values()), strict=True))
            if sent != expected and meeting.group.is_listed:
                evidence = f"In {meeting.label}, {sent:,} elements are sent, {expected:,} expected"
                doubt = "The dumps hold no split sizes, so they do not tell which member is wrong."
                return HangCause("mismatch", meeting.waiting, meeting, evidence, doubt)
        if not signatures:
            return None
        (usual, most), (_, next_most) = Counter(signatures.values()).most_common(2)
        odd = [rank for rank, one in signatures.items() if one != usual or most == next_most]
        evidence = f"At #{op.sequence} of {meeting.group.label}, {disagreement(signatures)}"
        doubt = "No call has a majority, so any of them may be the wrong one." * (most == next_most)
        return HangCause("mismatch", sorted(odd), meeting, evidence, doubt)

    def _left_behind(self, rank: int) -> HangCause | None:
        """Whether peers have completed an op that they could not have without this rank."""
        ops = (op for op in self.job.dumps[rank].pending() if op.kind in SYNCHRONIZING)
        for op in sorted(ops, key=lambda op: op.record):
            group = self.job.group_of(rank, op)
            if group.furthest >= op.sequence:
                meeting = self._meeting(rank, op)
                # A member that dies midway can leave some of the others in that very op.
                is_alone_to_blame = group.furthest > op.sequence or not meeting.missing
                own = self.ends.get(self.job.meeting_of[rank])
                if is_alone_to_blame and (own is None or own.kind == "undecided"):
                    return self._passed_by(rank, meeting)
        return None

    def _meeting(self, rank: int, op: RecordedOp) -> Meeting:
        if op is self.job.oldest[rank]:
            return self.job.meeting_of[rank]
        group = self.job.group_of(rank, op)
        if (group, op.sequence) not in self._meetings:
            self._meetings[group, op.sequence] = self.job.collective(op, group)
        return self._meetings[group, op.sequence]

    def _passed_by(self, rank: int, meeting: Meeting) -> HangCause:
        if meeting not in self._passed:
            self._passed[meeting] = _outrun(meeting)
        return replace(self._passed[meeting], ranks=[rank])

    def _guess_members(self, meetings: Sequence[Meeting]) -> None:
        """gloo lists no members, so a rank that has not used a group yet may still belong to it."""
        job = self.job
        idle = {rank for rank in job.dumps if rank not in job.oldest}
        awaited = {rank for rank in [*idle, *job.missing] if rank in self.graph} | {*self.ends}
        unlisted = [one for one in meetings if not one.group.is_listed or one.op.is_message]
        for meeting in unlisted:
            if meeting.op.is_message and len(meeting.waiting) > 1:
                continue
            is_first = meeting.op.sequence == 1 or meeting.op.is_message
            unseen = {
                rank
                for rank, dump in job.dumps.items()
                if rank not in meeting.waiting
                and (is_first or dump.has_lost_a_group)
                and (meeting.op.is_message or rank not in meeting.group.records)
            } | {*job.missing}
            stopped = unseen & {*idle, *job.missing}
            if not (unseen & awaited) and len(stopped) > 1 and not stopped.isdisjoint(idle):
                evidence = f"The dumps do not list who takes part in {meeting.label}"
                self.ends[meeting] = HangCause("undecided", sorted(stopped), meeting, evidence)
            elif targets := unseen & awaited or stopped or unseen:
                self.graph.add_edges_from((meeting, rank) for rank in targets)
                self.guessed.add(meeting)

    def _excuse_missing(self) -> None:
        """A rank with no dump must be waiting too, if it is in an op that a culprit holds up."""
        job = self.job
        if not job.missing:
            return
        firm = {
            vertex
            for vertex in self.graph
            if vertex in self.ends or (vertex in job.dumps and vertex not in job.oldest)
        }
        held_up = {*self._layers(firm)}
        for meeting in job.meetings:
            if meeting in held_up and not meeting.op.is_message:
                for rank in meeting.missing:
                    if rank in self.graph and rank not in self.excused:
                        self.excused[rank] = meeting
                        self.graph.add_edge(rank, meeting)

    def _layers(self, sources: Iterable[_Vertex]) -> dict[_Vertex, int]:
        """Everything that leads to the sources, with the number of arrows."""
        layers = nx.bfs_layers(self.graph.reverse(copy=False), [*sources])
        return {vertex: depth for depth, layer in enumerate(layers) for vertex in layer}

    def _last_parts(self) -> Iterator[set[_Vertex]]:
        """The vertices and circles that no arrow leaves."""
        self.graph.add_nodes_from(self.ends)
        for part in nx.strongly_connected_components(self.graph):
            if all(target in part for vertex in part for target in self.graph[vertex]):
                yield part

    def _cause(self, part: set[_Vertex]) -> HangCause | None:
        if len(part) > 1:
            return self._circle(part)
        (end,) = part
        if isinstance(end, Meeting):
            if end in self.ends:
                return self.ends[end] if self._is_open(end) else None
            evidence = f"All of {some_ranks(end.waiting)} are in {end.label}, and their calls agree"
            doubt = ""
            if not end.group.is_listed:
                doubt = (
                    f"The dumps do not list the members of {end.group.label}, so it may have more."
                )
            return HangCause("network", (), end, evidence, doubt) if end.waiting else None
        job = self.job
        waits = [one for one in self.graph.predecessors(end) if self._is_open(one)]
        if end in self.ends:
            cause = self.ends[end]
            if not waits and (job.outdated or job.dumps[end].backend == "gloo"):
                return None  # gloo marks an op as finished a moment after it returns
            if not waits:
                doubt = "No rank waits for it, so its dump may only be older than the others."
                cause = replace(cause, doubt=doubt)
        elif waits:
            cause = self._awaited(end, waits)
        else:
            return None
        if end in job.outdated or 4 * len(job.outdated) > len(job.dumps) + 3:
            evidence = "The dumps are of different moments, so the job was still running"
            return HangCause("undecided", [end], cause.meeting, evidence)
        return cause

    def _awaited(self, rank: int, waits: Sequence[Meeting]) -> HangCause:
        """A rank that others wait for, and that waits for nobody."""
        job = self.job
        meeting = min(
            waits, key=lambda one: (one in self.guessed, one.op.is_message, one.op.created_ns)
        )
        doubt = ""
        if meeting in self.guessed:
            doubt = (
                f"The dumps do not list the members of {meeting.group.label}, so this is inferred."
            )
        waiting = f"is awaited in {meeting.label} by {some_ranks(meeting.waiting)}"
        if rank in job.dumps:
            if not meeting.is_exact and not doubt:
                doubt = "Its dump does not tell whether it has already done its part of that op."
            return HangCause(
                "host", [rank], meeting, f"has nothing unfinished, and {waiting}", doubt
            )
        if 2 * len(job.missing) > job.world_size:
            evidence = f"The waits lead to ranks with no dump, and {len(job.missing):,} have none"
            return HangCause("undecided", [rank], meeting, evidence)
        doubt = f"{doubt} That it died is an inference: its dump may only be lost.".strip()
        return HangCause("died", [rank], meeting, f"left no readable dump, and {waiting}", doubt)

    def _circle(self, part: set[_Vertex]) -> HangCause:
        meetings = [one for one in self.job.meetings if one in part]
        ranks = sorted(one for one in part if isinstance(one, int))
        missing = sorted({rank for one in meetings for rank in one.missing})
        if missing and not any(one.absent for one in meetings):
            # Ops that are all enqueued can run side by side, in any order.
            held = next(one for one in meetings if one.missing)
            return replace(self._awaited(held.missing[0], [held]), ranks=missing)
        if cause := self._stuck_behind_messages(ranks, meetings):
            return cause
        steps = [
            f"{one.label} on {some_ranks(one.waiting)} waits for {some_ranks(self.graph[one])}"
            for one in meetings[:4]
        ]
        evidence = "; ".join(steps) + (f"; and {len(meetings) - 4:,} more" * (len(meetings) > 4))
        is_unpaired = any(one.op.is_message and not one.is_exact for one in meetings)
        if is_unpaired and len({one.op.sequence for one in meetings}) > 1:
            evidence += (
                ". That is a deadlock, or else a device is stuck in a send or a receive that its "
                "peer has completed; only dumps that hold every op tell which"
            )
            return HangCause("undecided", ranks, meetings[0], evidence)
        # The order that most ranks of the circle keep is taken as the right one.
        largest = max(meetings, key=lambda one: len(part.intersection(one.waiting)))
        if 2 * len(part.intersection(largest.waiting)) > len(ranks):
            ranks = sorted(set(ranks) - set(largest.waiting))
        doubt = ""
        if self.guessed.intersection(meetings):
            doubt = "The dumps do not list these groups' members, so the circle is inferred."
        elif not all(one.is_exact for one in meetings):
            doubt = (
                "The dumps do not hold every earlier op, so a device in this circle may instead be "
                "stuck in one that its peer has completed."
            )
        return HangCause("deadlock", ranks, self.job.meeting_of[ranks[0]], evidence, doubt)

    def _stuck_behind_messages(
        self, ranks: Sequence[int], meetings: Sequence[Meeting]
    ) -> HangCause | None:
        """A host that is stuck can leave a send or a receive open, which closes a false circle."""
        job = self.job
        only_messages = {r for r in ranks if all(op.is_message for op in job.dumps[r].pending())}
        if not only_messages:
            return None
        for rank in ranks:
            for op in job.dumps[rank].pending():
                if op.is_message:
                    continue
                meeting = self._meeting(rank, op)
                absent = meeting.absent
                is_minority = 0 < 2 * len(absent) < len(meeting.group.members)
                if is_minority and only_messages.issuperset(absent):
                    evidence = f"has not issued {meeting.label}, unlike most of its members"
                    doubt = (
                        "It has sends or receives open, which need not block a host. If they do "
                        f"here, {some_ranks(ranks)} are in a deadlock."
                    )
                    return HangCause("host", absent, meeting, evidence, doubt)
        return None

    @staticmethod
    def _merged(causes: Sequence[HangCause]) -> list[HangCause]:
        """Ranks with the same evidence become one cause."""
        alike: dict[tuple[str, str, str], list[HangCause]] = defaultdict(list)
        for cause in causes:
            alike[cause.kind, cause.evidence, cause.doubt].append(cause)
        merged = [
            replace(same[0], ranks=sorted({rank for one in same for rank in one.ranks}))
            for same in alike.values()
        ]
        return sorted(merged, key=lambda one: (not one.culprits, one.ranks or one.meeting.waiting))

    def _distances(self, causes: Sequence[HangCause]) -> dict[int, int]:
        ends = {
            rank
            for cause in causes
            for rank in (cause.ranks or cause.meeting.waiting)
            if rank in self.graph
        }
        graph = self.graph
        for cause in causes:  # those who made the usual call wait for those who did not
            if cause.kind in ("mismatch", "undecided") and cause.meeting in self.ends:
                graph.add_edges_from((cause.meeting, rank) for rank in cause.ranks)
                ends.update(cause.ranks)
        layers = self._layers(ends)
        return {rank: depth // 2 for rank, depth in layers.items() if isinstance(rank, int)}


def _only_suspected(cause: HangCause) -> HangCause:
    """Beside a culprit that has a dump, a rank that has none may just be waiting for it."""
    evidence = (
        f"{cause.meeting.label} waits for {some_ranks(cause.ranks)}, with no dump to tell whether "
        "it died or only waits for a culprit in turn"
    )
    return HangCause("undecided", cause.ranks, cause.meeting, evidence)


def _with_numbering_doubt(cause: HangCause) -> HangCause:
    meeting = cause.meeting
    if meeting.op.is_message or meeting.group.is_numbered:
        return cause
    doubt = (
        f"Before torch 2.6, messages shift the numbers of {meeting.group.label}'s collectives, so "
        "its members' oldest unfinished ones are taken to be the same."
    )
    return replace(cause, doubt=f"{cause.doubt} {doubt}".strip())


def _outrun(meeting: Meeting) -> HangCause:
    """Why some members are still in an op that others have completed."""
    passed, op = some_ranks(meeting.passed), meeting.op
    if len(meeting.waiting) > 2 * len(meeting.passed):
        # A smaller call ends early, and so can a broadcast's root.
        records = meeting.group.records
        is_seen = all(records[rank].op(op.sequence) for rank in meeting.passed)
        if not (is_seen and op.kind in SYNCHRONIZING):
            evidence = (
                f"Only {passed} completed {meeting.label}: a call that differs, the network or "
                "the other members' devices could each cause that"
            )
            return HangCause("undecided", (), meeting, evidence)
    evidence = f"has not finished {meeting.label}, which {passed} completed"
    return HangCause("device", (), meeting, evidence)


def _message_in_words(op: RecordedOp) -> str:
    return f"{op.kind} of {sum(op.sizes):,} {' + '.join(op.dtypes)}".strip()


def disagreement(signatures: Mapping[int, str]) -> str:
    """
    >>> disagreement({0: "barrier", 1: "broadcast of 4 int64", 2: "barrier"})
    'rank 1 called broadcast of 4 int64 and ranks 0, 2 called barrier'
    """
    callers = defaultdict(list)
    for rank, signature in sorted(signatures.items()):
        callers[signature].append(rank)
    ordered = sorted(callers.items(), key=lambda pair: len(pair[1]))
    return listed((f"{some_ranks(ranks)} called {signature}" for signature, ranks in ordered), 3)
