"""What the host was doing at each moment of a trace, and in which of the user's functions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardviz.jobs.model.intervals import Intervals
from shardviz.jobs.model.names import clipped, is_framework, place
from shardviz.jobs.model.timeline import TracedActivity
from shardviz.jobs.on_rank.events import EventTable, TraceEvents, role_of

BACKEND_EVENT = re.compile(r"(gloo|\w*ccl\w?|mpi|ucc):(?!:)")
_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_ADDRESS = re.compile(r" (of \S+ object )?at 0x[0-9a-f]+")
_AUTOGRAD = "autograd::engine::evaluate_function: "
_NOTHING = TracedActivity("gap", "time in no recorded op", "")

Sample = tuple[int, str]  # µs since 1970, and the user's line that was running


@dataclass(frozen=True)
class HostThread:
    """From each of `times` to the next, the thread was in that one of `activities`."""

    times: np.ndarray
    activities: np.ndarray  # indices into `Host.activities`
    busy: Intervals


class Host:
    """The main thread, and autograd's."""

    def __init__(self, trace: TraceEvents, samples: Sequence[Sample]) -> None:
        self._indices = {_NOTHING: 0}
        self._inner: dict[tuple[int, str], int] = {}
        self.activities = [_NOTHING]
        by_thread = defaultdict(list)
        for at, event in enumerate(trace.host.events):
            by_thread[event.tid].append(at)
        self._tables = {tid: trace.host.take(own) for tid, own in by_thread.items()}
        self._main = trace.steps.events[0].tid if len(trace.steps) else self._first_with_an_op()
        self._threads = {
            tid: self._thread(table)
            for tid, table in self._tables.items()
            if tid == self._main or any(one.name.startswith(_AUTOGRAD) for one in table.events)
        }
        self._sample_times = np.array([time - trace.epoch_us for time, _ in samples], float)
        self._sample_lines = [line for _, line in samples]

    def _first_with_an_op(self) -> int | str | None:
        firsts = {
            tid: table.start[at]
            for tid, table in self._tables.items()
            if (at := next(_ops(table), None)) is not None
        }
        return min(firsts, key=firsts.__getitem__, default=None)

    def _index(self, activity: TracedActivity) -> int:
        if activity not in self._indices:
            self._indices[activity] = len(self.activities)
            self.activities.append(activity)
        return self._indices[activity]

    def _inside(self, outer: int, name: str, is_python: bool) -> int:
        """Torch's own calls count as the op, or the user's call, that led to them."""
        around = self.activities[outer]
        frame = _FRAME.fullmatch(name) if is_python else None
        if frame and not is_framework(frame[1]):
            function = f"{place(frame[1], int(frame[2]))} ({clipped(frame[3])})"
            return self._index(TracedActivity("python", "its own Python code", function))
        if is_python:
            if around.name != "its own Python code":
                return outer
            called = frame[3] if frame else _ADDRESS.sub("", name)
            return self._index(TracedActivity("python", clipped(called), around.function))
        if around.name.startswith("aten::"):
            return outer
        return self._index(
            TracedActivity("op", clipped(name.removeprefix(_AUTOGRAD)), around.function)
        )

    def _thread(self, table: EventTable) -> HostThread:
        times, activities = [-np.inf], [0]
        open_ends, open_activities = [np.inf], [0]

        def close_until(time: float) -> None:
            while open_ends[-1] <= time:
                times.append(open_ends.pop())
                open_activities.pop()
                activities.append(open_activities[-1])

        spans = zip(table.events, table.start.tolist(), table.end.tolist(), strict=True)
        for event, start, end in spans:
            close_until(start)
            key = (open_activities[-1], event.name)
            if (inner := self._inner.get(key)) is None:
                inner = self._inner[key] = self._inside(*key, role_of(event) == "python")
            if inner and not activities[-1]:
                gap = f"a gap before {self.activities[inner].name}"
                activities[-1] = self._index(TracedActivity("gap", gap, ""))
            times.append(start)
            activities.append(inner)
            open_ends.append(min(end, open_ends[-1]))
            open_activities.append(inner)
        close_until(table.end.max())
        ops = [*_ops(table)]
        busy = Intervals.of(table.start[ops], table.end[ops])
        return HostThread(np.array(times), np.array(activities), busy)

    def at(self, tid: int | str, time: float) -> TracedActivity:
        thread = self._threads.get(tid)
        if thread is None:
            return _NOTHING
        return self.activities[thread.activities[thread.times.searchsorted(time, "right") - 1]]

    def function_at(self, tid: int | str, time: float) -> str:
        """Autograd's threads have no frames, so there it is the one that called `backward`."""
        return self.at(tid, time).function or self.at(self._main or 0, time).function

    def seconds(self, counted: Intervals, bounds: np.ndarray) -> np.ndarray:
        """Activities × steps: the time that each took of `counted`, between each two bounds."""
        totals = np.zeros((len(self.activities), len(bounds) - 1))
        for tid, thread in sorted(self._threads.items(), key=lambda pair: pair[0] == self._main):
            own = counted if tid == self._main else counted - ~thread.busy
            counted = counted - own
            times = np.union1d(thread.times.clip(bounds[0], bounds[-1]), bounds)
            activities = thread.activities[thread.times.searchsorted(times[:-1], "right") - 1]
            steps = bounds.searchsorted(times[:-1], "right") - 1
            np.add.at(totals, (activities, steps), np.diff(own.before(times)) / 1e6)
        return totals

    def lines(self) -> list[str]:
        """For each activity, the line that was sampled in it most often, or else its function."""
        seen: dict[TracedActivity, Counter[str]] = defaultdict(Counter)
        for time, line in zip(self._sample_times.tolist(), self._sample_lines, strict=True):
            seen[self.at(self._main or 0, time)][line] += 1
        return [
            seen[one].most_common(1)[0][0] if one in seen else one.function
            for one in self.activities
        ]


def _ops(table: EventTable) -> Iterator[int]:
    return (at for at, event in enumerate(table.events) if role_of(event) == "op")
