"""What the ranks print, in the calling cell: by rank, equal lines folded, floods shortened."""

import itertools
import time
from collections import Counter, deque

from shardviz.text import name_ranks

_HOLD = 2.0  # seconds that a line waits for the same line from other ranks
_LINES = 1000  # for all ranks together, but never fewer than _TAIL each
_LINES_A_SECOND = 2  # more for each rank, so that a long job's log is no flood
_TAIL = 20
_WIDTH = 2000


class Transcript:
    """The output of one call."""

    def __init__(self, size: int) -> None:
        self._allowance = max(_TAIL, _LINES // size)
        self._began = time.monotonic()
        self._waiting: dict[int, list[tuple[float, str]]] = {}
        self._accepted: Counter[int] = Counter()
        self._over: Counter[int] = Counter()
        self._tails: dict[int, deque[str]] = {}

    def add(self, rank: int, text: str) -> None:
        if not text:
            return
        now = time.monotonic()
        allowed = self._allowance + _LINES_A_SECOND * int(now - self._began)
        for line in _lines(text):
            if self._accepted[rank] < allowed:
                self._release_tail(rank, keep=0)
                self._accepted[rank] += 1
                self._waiting.setdefault(rank, []).append((now, line))
            else:
                self._over[rank] += 1
                self._tails.setdefault(rank, deque(maxlen=_TAIL)).append(line)

    def _release_tail(self, rank: int, keep: int) -> None:
        """Say how much of a flood was left out, and queue the last `keep` lines of it."""
        if over := self._over.pop(rank, 0):
            tail = list(self._tails.pop(rank))[_TAIL - keep if over >= _TAIL else 0 :][:keep]
            gap = [f"… {over - len(tail):,} lines left out"] if over > len(tail) else []
            self._waiting.setdefault(rank, []).extend((time.monotonic(), x) for x in gap + tail)

    def take_due(self) -> str:
        """The lines that have waited long enough, with those that are folded into them."""
        if not self._waiting:
            return ""
        limit = time.monotonic() - _HOLD
        due = {line for held in self._waiting.values() for when, line in held if when < limit}
        taken = {}
        for rank, held in self._waiting.items():
            count = max((i + 1 for i, (_, line) in enumerate(held) if line in due), default=0)
            taken[rank] = [line for _, line in held[:count]]
            del held[:count]
        return fold(taken)

    def take_all(self) -> str:
        for rank in list(self._over):
            self._release_tail(rank, keep=_TAIL)
        waiting, self._waiting = self._waiting, {}
        return fold({rank: [line for _, line in held] for rank, held in waiting.items()})


def _lines(text: str) -> list[str]:
    """Lines as a terminal would leave them, with runs of one line counted."""
    final = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")[:-1])
    lines = []
    for line, run in itertools.groupby(final):
        shown = line if len(line) <= _WIDTH else f"{line[:_WIDTH]}… ({len(line):,} characters)"
        count = sum(1 for _ in run)
        lines += [shown] * count if count <= 3 else [f"{shown} (×{count:,})"]
    return lines


def fold(lines: dict[int, list[str]]) -> str:
    r"""Merge the ranks' lines, keeping each rank's order.

    >>> print(fold({0: ["start", "loss 1", "end"], 1: ["start", "loss 2", "end"]}), end="")
    [ranks 0-1] start
    [rank 0] loss 1
    [rank 1] loss 2
    [ranks 0-1] end
    """
    queues = {rank: deque(lines[rank]) for rank in sorted(lines) if lines[rank]}
    held = {rank: Counter(queue) for rank, queue in queues.items()}
    holders = Counter(line for counts in held.values() for line in counts)
    merged = []
    while queues:
        heads: dict[str, list[int]] = {}
        for rank, queue in queues.items():
            heads.setdefault(queue[0], []).append(rank)
        # A line that other ranks have yet to reach waits for them, unless every line must.
        ready = (line for line, ranks in heads.items() if len(ranks) == holders[line])
        line = next(ready, next(iter(heads)))
        merged.append(f"[{name_ranks(heads[line])}] {line}\n")
        for rank in heads[line]:
            queues[rank].popleft()
            held[rank][line] -= 1
            holders[line] -= not held[rank][line]
            if not queues[rank]:
                del queues[rank]
    return "".join(merged)
