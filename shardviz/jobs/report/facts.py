"""What the two reports hold beside their frames."""

from dataclasses import dataclass

from shardviz.jobs.model.stragglers import Pattern


@dataclass(frozen=True)
class HangFacts:
    culprits: list[int]
    missing: list[int]  # the ranks with no dump
    backend: str
    entries: int
    has_frames: bool
    is_world_known: bool  # if not, it ends with the highest rank that has a file
    unlisted_groups: list[str]  # in which ranks wait
    timed_out: list[int]  # the ranks with an op that gloo marks as finished, taken as failed
    is_brief: bool  # the dumps were written just after the waits began
    outdated: list[int]  # the ranks that went on after their dump
    earlier_mismatches: list[str]  # in words


@dataclass(frozen=True)
class ProfileFacts:
    pattern: Pattern
    stragglers: list[int]  # worst first
    late_ranks: list[int]  # in any step, worst first
    missing: list[int]  # the ranks with no trace
    steps: list[int]
    step_seconds: float  # the mean, on the typical rank
    cost_seconds: float  # of late ranks, a step
    on_gpu: bool
    has_steps: bool
    has_stacks: bool
    events: int  # the collectives in all traces, each member's counted
    matched_events: int
    messages: int  # sends and receives
    matched_by: list[str]
    guessed_groups: bool
    hardware: str
