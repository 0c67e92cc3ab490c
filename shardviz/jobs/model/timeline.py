"""What one rank's profiler trace is reduced to. Times are in seconds, on the rank's own clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The columns of `TraceSummary.times`. All but "comm" add up to "step".
PARTS = ("step", "compute", "comm", "exposed", "memory", "idle")
PIECES = 8  # into which a collective is cut, to tell when in it the rank did not compute


class TracedGroup(NamedTuple):
    name: str
    description: str
    members: Sequence[int]  # empty if they are not listed
    size: int


class CommLabel(NamedTuple):
    """What a trace says of a collective, apart from its time and size."""

    kind: str
    group: TracedGroup | None
    where: str


class TracedActivity(NamedTuple):
    """Something that a rank spends time on."""

    kind: str  # "kernel", "op", "python" or "gap"
    name: str
    function: str  # the innermost of the user's own, with the line of its `def`


@dataclass(frozen=True)
class CommEvents:
    """A rank's collectives and messages, in the order of their starts."""

    labels: Sequence[CommLabel]
    label: np.ndarray  # an index into `labels`
    step: np.ndarray  # its number
    sequence: np.ndarray  # -1 where the trace has none
    bytes: np.ndarray  # of the larger of input and output; on gloo, of the input; NaN if unknown
    start: np.ndarray
    end: np.ndarray
    exposed_before: np.ndarray  # all the exposed communication before its start
    exposed: np.ndarray  # from its start to the end of each piece


@dataclass(frozen=True)
class TraceSummary:
    rank: int | None
    world_size: int
    on_gpu: bool
    has_steps: bool
    has_stacks: bool
    groups: Sequence[TracedGroup]
    epoch_us: int  # the time 0 of this summary, since 1970; its first step begins then
    steps: np.ndarray  # their numbers
    times: np.ndarray  # steps × PARTS
    comm: CommEvents
    activities: Sequence[TracedActivity]
    activity_lines: Sequence[str]  # the exact line where that is known, or else the function
    activity_seconds: np.ndarray  # activities × steps
