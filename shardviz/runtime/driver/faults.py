"""After a fault: getting the ranks back, and raising one error that blames the right rank.

Ranks keep their variables wherever that can be done.
"""

import itertools
import linecache
import os
import signal
import sys

from shardviz.errors import RankError
from shardviz.runtime.driver.call import ClusterCall
from shardviz.runtime.driver.pool import Slot
from shardviz.runtime.transport.messages import Exit, Failure, Frame
from shardviz.text import name_ranks

# Seconds that the other ranks get at each step. Together they keep a fault under two seconds.
TO_FAIL_ALIKE = 0.2
TO_BE_FREED = 0.3
TO_BE_INTERRUPTED = 0.7
_TO_SHOW_STACKS = 4.0
_RUNTIME = os.path.join("shardviz", "runtime", "")
_COLLECTIVES = (os.path.join("torch", "distributed", ""), os.path.join("shardviz", "collectives"))
_MAX_FRAMES, _MAX_STACKS, _LAST_LINES = 40, 8, 15


def collect_stacks(call: ClusterCall) -> None:
    """Find out where the busy ranks are."""
    call.pool.order("stacks", call.busy)
    call.listen_until(lambda: all(s.rank in call.stacks for s in call.busy), _TO_SHOW_STACKS)


def all_fail_alike(call: ClusterCall) -> bool:
    """Whether every rank raises at the same place, as on a typing mistake.

    They are then still in step, and their group and whatever was built on it can be kept.
    """

    def places() -> set[object]:
        failures = [reply.failure for reply in call.replies.values()]
        return {tuple(f.chain[-1].frames) if f and not f.is_follow_on else None for f in failures}

    def differ() -> bool:
        return (
            bool(call.exits or call.lost or call.dropped) or places() > {None} or len(places()) > 1
        )

    call.listen_until(lambda: not call.busy or differ(), TO_FAIL_ALIKE)
    everyone = len(call.replies) == len(call.pool.slots)
    return everyone and not differ() and places() != {None}


def free_ranks(call: ClusterCall, *, interrupt_now: bool) -> None:
    """Bring every rank out of its call and its group, and end those that do not come."""
    pool = call.pool
    if interrupt_now:
        pool.order("interrupt", call.busy)
    # A rank that leaves closes its sockets, which frees the next one from its collective.
    for slot in pool.slots:
        call.ask(slot, "leave")
    call.listen_until(lambda: not call.busy and not _unexplained(call), TO_BE_FREED)
    pool.order("interrupt", call.busy)
    call.listen_until(lambda: not call.busy and not _unexplained(call), TO_BE_INTERRUPTED)
    call.kill(call.busy + _unexplained(call))


def _unexplained(call: ClusterCall) -> list[Slot]:
    """The ranks that have gone, and whose supervisor has yet to say how."""
    return [s for s in call.dropped if s.rank not in call.exits and s not in call.lost]


def first_failure(call: ClusterCall) -> tuple[int, Failure] | None:
    """The lowest rank with an error of its own, or else the first to report any."""
    failed = [(rank, reply.failure) for rank, reply in call.replies.items() if reply.failure]
    own = [(rank, failure) for rank, failure in failed if not failure.is_follow_on]
    return min(own) if own else next(iter(failed), None)


def has_death(call: ClusterCall) -> bool:
    return bool(call.lost or call.exits or call.dropped)


def blame(call: ClusterCall) -> RankError:
    """The error for a call in which a rank was lost, died or raised."""
    if call.lost:
        return _lost(call)
    raised = first_failure(call)
    # A rank can die of another's error, when a collective is cut off under it.
    if raised is not None and not (has_death(call) and raised[1].is_follow_on):
        return _raised(call, *raised)
    if call.exits:
        return _died(list(call.exits.values()))
    rank = call.dropped[0].rank
    return RankError(f"Rank {rank} closed its connection to the notebook.", rank)


def _lost(call: ClusterCall) -> RankError:
    ranks = sorted(slot.rank for slot in call.lost)
    hosts = ", ".join(sorted(set(call.lost.values())))
    fix = call.pool.explain_absence()
    return RankError(f"Lost contact with {name_ranks(ranks)} on {hosts}. {fix}", ranks[0])


def _died(exits: list[Exit]) -> RankError:
    first = exits[0]
    message = f"Rank {first.rank} {_cause_of_death(first.code)}."
    if first.code == -signal.SIGKILL:
        message += " If nobody killed it, the system ran out of memory."
    if others := [notice.rank for notice in exits[1:]]:
        message += f" So ended {name_ranks(others)} too."
    if lines := first.last_output.strip().splitlines():
        lines = [line for line in lines if _RUNTIME not in line and "Extension modules" not in line]
        message += "\n\nIts last output:\n" + "\n".join(lines[-_LAST_LINES:]).rstrip()
    return RankError(message, first.rank)


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    known = {number.value: number.name for number in signal.Signals}
    name = f" ({known[-code]})" if -code in known else ""
    return f"was killed by signal {-code}{name}"


def _raised(call: ClusterCall, rank: int, failure: Failure) -> RankError:
    summary = failure.chain[-1].summary
    alike = [
        other
        for other, reply in call.replies.items()
        if other != rank and reply.failure and reply.failure.chain[-1].summary == summary
    ]
    also = f" (so did {name_ranks(alike)})" if alike else ""
    tracebacks = "\n\nThat led to:\n\n".join(
        "\n".join([f"Traceback on rank {rank}:", *_format(link.frames), link.summary])
        for link in failure.chain
    )
    headline = summary.splitlines()[0][:300]
    return RankError(f"Rank {rank} raised {headline}{also}\n\n{tracebacks}", rank)


def hung(call: ClusterCall, seconds: float) -> RankError:
    """The error for a call that ran out of time, with equal stacks shown once."""
    groups: dict[tuple[Frame, ...], list[int]] = {}
    for rank in sorted(slot.rank for slot in call.busy):
        groups.setdefault(tuple(call.stacks.get(rank, ())), []).append(rank)
    parts = [f"The call did not end within timeout={seconds:g} seconds."]
    # The odd ones out come first: the rest are usually waiting for them.
    for frames, ranks in sorted(groups.items(), key=lambda group: len(group[1]))[:_MAX_STACKS]:
        lines = _format(list(frames)) or ["  (no stack: stopped, or outside the call)"]
        parts.append("\n".join([f"{name_ranks(ranks).capitalize()}:", *lines]))
    if len(groups) > _MAX_STACKS:
        parts.append(f"{len(groups) - _MAX_STACKS} more stacks are left out.")
    if call.replies:
        parts.append(f"{name_ranks(call.replies).capitalize()} had finished.")
    elsewhere = [r for frames, ranks in groups.items() if not _in_collective(frames) for r in ranks]
    suspects = elsewhere or list(call.replies)
    return RankError("\n\n".join(parts), suspects[0] if len(suspects) == 1 else None)


def _in_collective(frames: tuple[Frame, ...]) -> bool:
    return bool(frames) and any(part in frames[-1][0] for part in _COLLECTIVES)


def _format(frames: list[Frame]) -> list[str]:
    """Frames as Python prints them, from the user's function down."""
    ours = [index for index, frame in enumerate(frames) if _RUNTIME in frame[0]]
    shown = frames[ours[-1] + 1 :] if ours else frames
    shown = [frame for frame, _ in itertools.groupby(shown)]  # a recursion shows once
    lines = ["  …"] if len(shown) > _MAX_FRAMES else []
    for file, number, function, text in shown[-_MAX_FRAMES:]:
        lines.append(f"  {_name_source(file)}, line {number}, in {function}")
        # Only the notebook has the source of its cells.
        if text := text or linecache.getline(file, number).strip():
            lines.append(f"    {text}")
    return lines


def _name_source(file: str) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell else None
    return " ".join(cell) if cell else f'File "{file}"'
