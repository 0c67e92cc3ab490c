"""Which file speaks for which rank, and why the others are left out."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from shardviz.errors import InputError
from shardviz.jobs.model.dump import DumpSummary
from shardviz.jobs.model.moments import of_an_earlier_run
from shardviz.jobs.model.names import ranks_in_names
from shardviz.jobs.model.timeline import TraceSummary
from shardviz.text import counted, listed

Reduced = TypeVar("Reduced", DumpSummary, TraceSummary)
_Claims = Mapping[int, Sequence[tuple[str, Reduced]]]


class LeftOut(NamedTuple):
    path: str
    reason: str  # the rest of a sentence that begins with its name
    is_foreign: bool = False


@dataclass
class RankFiles(Generic[Reduced]):
    summaries: dict[int, Reduced]  # by rank, in order
    paths: dict[int, str] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    unreadable: set[int] = field(default_factory=set)  # the ranks that damaged files are named for

    def least_world(self) -> int:
        stated = max(one.world_size for one in self.summaries.values())
        return max(stated, max(self.summaries) + 1)

    def world_size(self, given: int | None) -> int:
        least: int = self.least_world()
        if given is not None and given < least:
            raise InputError(
                f"world_size={given} is too small: the files name rank {least - 1}. Leave it out, "
                "or name one run's files only."
            )
        if given or any(one.world_size == least for one in self.summaries.values()):
            return given or least
        return max([least, *(rank + 1 for rank in self.unreadable if rank < 2 * least)])


def dumps_by_rank(
    read: Sequence[tuple[str, DumpSummary]], left_out: Sequence[LeftOut]
) -> RankFiles[DumpSummary]:
    """A dump does not hold its rank, so its name must."""
    files: RankFiles[DumpSummary] = RankFiles({}, left_out=[*left_out])
    claims = defaultdict(list)
    # JSON has no key for an empty list of ops, so only the other dumps tell if ops were asked for.
    has_ops = any(dump.entries for _, dump in read)
    for (path, dump), rank in zip(read, _named_ranks(read, files), strict=True):
        used = (one for one in dump.groups.values() if one.members and one.issued is not None)
        if rank is None:
            files.left_out.append(LeftOut(path, "has no rank in its name; end it with the rank"))
        elif dump.may_lack_ops and not has_ops:
            reason = "was written without its ops; dump it with includeCollectives=True"
            files.left_out.append(LeftOut(path, reason))
        elif any(rank not in (one.members or ()) for one in used):
            reason = f"is named for rank {rank}, which is not in its groups; use the global rank"
            files.left_out.append(LeftOut(path, reason))
        else:
            claims[rank].append((path, dump))
    _choose(files, claims, "flight-recorder dump", lambda dump: (dump.newest_ns, dump.has_frames))
    for rank in of_an_earlier_run(files.summaries):
        del files.summaries[rank]
        files.left_out.append(LeftOut(files.paths.pop(rank), "is from an earlier run"))
    return files


def traces_by_rank(
    read: Sequence[tuple[str, TraceSummary]], left_out: Sequence[LeftOut]
) -> RankFiles[TraceSummary]:
    """A schedule that repeats writes several for each rank; the latest that most have is taken."""
    files: RankFiles[TraceSummary] = RankFiles({}, left_out=[*left_out])
    claims = defaultdict(list)
    for (path, trace), named in zip(read, _named_ranks(read, files), strict=True):
        rank = trace.rank if trace.rank is not None else named if len(read) > 1 else named or 0
        if rank is None:
            files.left_out.append(LeftOut(path, "has no rank, in it or in its name"))
        else:
            claims[rank].append((path, trace))
    cycles = Counter(
        steps for own in claims.values() for steps in {trace.steps.tobytes() for _, trace in own}
    )
    _choose(
        files, claims, "profiler trace", lambda one: (cycles[one.steps.tobytes()], one.epoch_us)
    )
    on_gpu = any(trace.on_gpu for trace in files.summaries.values())
    for rank in [rank for rank, trace in files.summaries.items() if trace.on_gpu != on_gpu]:
        del files.summaries[rank]
        files.left_out.append(LeftOut(files.paths.pop(rank), "has no kernels, unlike the others"))
    return files


def _named_ranks(read: Sequence[tuple[str, Any]], files: RankFiles[Any]) -> list[int | None]:
    damaged = [one.path for one in files.left_out if not one.is_foreign]
    ranks = ranks_in_names([*(path for path, _ in read), *damaged])
    files.unreadable = {rank for rank in ranks[len(read) :] if rank is not None}
    return ranks[: len(read)]


def _choose(
    files: RankFiles[Reduced], claims: _Claims[Reduced], what: str, key: Callable[[Reduced], Any]
) -> None:
    if not claims:
        reasons = listed((f"{one.path} {one.reason}" for one in files.left_out), 3)
        raise InputError(
            f"No {what} can be used among {counted(len(files.left_out), 'file')}: {reasons}."
        )
    for rank, own in sorted(claims.items()):
        *others, (path, summary) = sorted(own, key=lambda pair: key(pair[1]))
        for other, _ in others:
            if os.path.dirname(other) != os.path.dirname(path) or other == path:
                raise InputError(
                    f"{other} and {path} are both of rank {rank}, so these files are of several "
                    "runs, or named by local rank. Name one run's folder, or a glob of its files."
                )
            reason = f"is a second file of rank {rank}, beside {os.path.basename(path)}"
            files.left_out.append(LeftOut(other, reason))
        files.summaries[rank], files.paths[rank] = summary, path
    worlds = {one.world_size for one in files.summaries.values() if isinstance(one, TraceSummary)}
    if len(worlds - {0}) > 1:
        raise InputError(
            f"These traces are of jobs of {listed(sorted(worlds - {0}))} ranks. Name one run's "
            "folder, or a glob of its files."
        )
