"""The events of a profiler trace, by category, as arrays."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from shardviz.jobs.on_rank.files import Unreadable, contents

LARGEST_TRACE = 4_000_000_000  # bytes, decompressed

# Kineto has renamed its categories over the years.
_CATEGORIES = {
    "device": ("kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"),
    "launch": ("cuda_runtime", "cuda_driver", "xpu_runtime", "Runtime"),
    "op": ("cpu_op", "Operator", "operator"),
    "annotation": ("user_annotation",),
    "python": ("python_function",),
}
_ROLES = {category: role for role, categories in _CATEGORIES.items() for category in categories}
_STEP = re.compile(r"ProfilerStep ?#([0-9]{1,15})")


class ChromeEvent(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: float | None = None
    dur: float | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")  # most are never needed


class ChromeTrace(msgspec.Struct, rename="camel"):
    trace_events: list[ChromeEvent] | None = None
    distributed_info: dict[str, Any] | None = None
    base_time_nanoseconds: int = 0
    pg_config: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="pg_config")  # of a dump


class _Correlated(msgspec.Struct, gc=False):
    correlation: int = -1


_decode_trace = msgspec.json.Decoder(ChromeTrace, strict=False).decode
_decode_correlated = msgspec.json.Decoder(_Correlated, strict=False).decode


@dataclass(frozen=True)
class EventTable:
    """Events in the order of their starts, an outer one before those inside it. Times are in µs."""

    events: Sequence[ChromeEvent]
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, events: Sequence[ChromeEvent], zero: float) -> Self:
        start = np.array([event.ts for event in events], float) - zero
        end = start + np.array([event.dur for event in events], float)
        if not (np.abs(start) < 1e14).all() or not (np.abs(end) < 1e14).all():
            raise Unreadable("has events that are years apart")
        return cls(events, start, end).take(np.lexsort((-end, start)))

    def take(self, indices: Any) -> Self:
        chosen = np.asarray(indices, int)
        events = [self.events[at] for at in chosen.tolist()]
        return type(self)(events, self.start[chosen], self.end[chosen])

    def where(self, flags: Any) -> Self:
        return self.take(np.flatnonzero(flags))

    def named(self, pattern: re.Pattern[str]) -> np.ndarray:
        """Whether each name begins with the pattern."""
        names = [event.name for event in self.events]
        matching = {name for name in set(names) if pattern.match(name)}
        return np.array([name in matching for name in names], bool)

    def correlations(self) -> list[int]:
        return [_decode_correlated(event.args).correlation for event in self.events]

    def __len__(self) -> int:
        return len(self.events)


@dataclass(frozen=True)
class TraceEvents:
    info: dict[str, Any]
    epoch_us: int
    steps: EventTable
    step_numbers: list[int]
    device: EventTable
    launches: EventTable
    host: EventTable  # ops, annotations and Python's calls


def role_of(event: ChromeEvent) -> str:
    return _ROLES[event.cat]


def read_events(path: str) -> TraceEvents:
    trace = _decode_trace(contents(path, "profiler trace", (b"{",), LARGEST_TRACE))
    if trace.trace_events is None:
        what = "is a flight-recorder dump, which `hang` reads" if trace.pg_config else ""
        raise Unreadable(what or "is not a profiler trace", True)
    by_role: dict[str | None, list[ChromeEvent]] = defaultdict(list)
    for event in trace.trace_events:
        if event.ph == "X" and event.ts is not None and event.dur is not None and event.dur >= 0:
            by_role[_ROLES.get(event.cat)].append(event)
    steps, host = {}, by_role["python"]
    for event in by_role["op"] + by_role["annotation"]:
        if event.name.startswith("ProfilerStep") and (step := _STEP.match(event.name)):
            steps[int(step[1])] = event
        else:
            host.append(event)
    if not (by_role["op"] or by_role["annotation"] or by_role["device"]):
        raise Unreadable("holds no op or kernel of torch's profiler", True)
    ordered = sorted(steps, key=lambda number: steps[number].ts or 0)
    firsts = steps.values() or by_role["op"] + by_role["annotation"] or by_role["device"]
    zero = int(min(event.ts or 0 for event in firsts))
    return TraceEvents(
        info=trace.distributed_info or {},
        epoch_us=trace.base_time_nanoseconds // 1000 + zero,
        steps=EventTable.of([steps[number] for number in ordered], zero),
        step_numbers=ordered,
        device=EventTable.of(by_role["device"], zero),
        launches=EventTable.of(by_role["launch"], zero),
        host=EventTable.of(host, zero),
    )
