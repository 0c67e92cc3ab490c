"""A profile in words: its headline, who is late and why, and what the traces leave open."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from shardviz.jobs.model.names import some_ranks
from shardviz.jobs.model.stragglers import LEAST_SHARE
from shardviz.jobs.report.facts import ProfileFacts
from shardviz.jobs.report.files import left_out_findings
from shardviz.report import Finding
from shardviz.text import byte_size, counted, duration, shorten

Frames = Mapping[str, pd.DataFrame]
MOST_NAMED = 3
NOTABLE_SHARE = 0.25  # of a step
SLOW_SHARE = 0.5  # of the hardware's bandwidth

_FIXES = {
    "kernel": "If its inputs are no larger, check that GPU's clocks and temperature.",
    "op": "Even out that work among the ranks, or check what else runs on its host.",
    "python": "Even out that work among the ranks, or move it off the training thread.",
    "gap": "Check its data loader, its garbage collector, and what else runs on its host.",
}


def rate(bytes_per_second: float) -> str:
    return f"{byte_size(bytes_per_second)}/s"


def _cost(facts: ProfileFacts) -> str:
    share = facts.cost_seconds / facts.step_seconds
    return f"{duration(facts.cost_seconds)} of a {duration(facts.step_seconds)} step ({share:.0%})"


def profile_headline(facts: ProfileFacts, frames: Frames) -> str:
    traced = len(frames["ranks"])
    among = f" among the {traced:,} traced ranks" if facts.missing else ""
    if facts.stragglers:
        who = some_ranks(facts.stragglers).capitalize()
        pattern = facts.pattern if len(facts.steps) > 1 else ""
        if len(facts.stragglers) > 1:
            return f"{who} are {f'{pattern} stragglers'.strip()}{among}: they cost {_cost(facts)}"
        noun = f"{'an' if pattern == 'intermittent' else 'a'} {f'{pattern} straggler'.strip()}"
        return f"{who} is {noun}{among}: it costs {_cost(facts)}"
    if facts.pattern == "moving":
        return f"The straggler moves from rank to rank{among}, and costs {_cost(facts)}"
    shares = _shares(frames["steps"])
    step = f"{shares['compute']:.0%} of a {duration(facts.step_seconds)} step is compute"
    if traced == 1:
        return f"One trace cannot show a straggler; {step}"
    if busiest := _busiest_stage(facts, frames):
        return f"No rank is seen to be late at a collective{among}, but {busiest}"
    if 2 * facts.matched_events < max(facts.events, 1):
        why = "few of their collectives match" if facts.events else "they hold no collectives"
        return f"The traces cannot show a straggler, since {why}; {step}"
    return f"No straggler{among}; {step}"


def _busiest_stage(facts: ProfileFacts, frames: Frames) -> str:
    """A pipeline's stages wait in sends and receives, so a slow one shows only in its compute."""
    compute = frames["steps"].groupby("rank")["compute_seconds"].mean()
    usual = compute.quantile(0.5, interpolation="lower")
    least = 2 * LEAST_SHARE * facts.step_seconds
    busiest = compute[(compute - usual > least) & (compute.max() - compute < least / 2)]
    if facts.stragglers or not facts.messages or busiest.empty:
        return ""
    return (
        f"{some_ranks(busiest.index)} compute{'s' * (len(busiest) == 1)} for "
        f"{duration(busiest.mean())} a step, to the median rank's {duration(usual)}"
    )


def _shares(steps: pd.DataFrame) -> dict[str, float]:
    whole = steps["step_seconds"].sum() or 1.0
    parts = ("compute", "exposed", "waiting", "idle")
    return {part: steps[f"{part}_seconds"].sum() / whole for part in parts}


def profile_findings(facts: ProfileFacts, frames: Frames) -> Iterator[Finding]:
    yield from _late_ranks(facts, frames)
    if busiest := _busiest_stage(facts, frames):
        yield Finding(
            "uneven-stages",
            "warning",
            f"{busiest.capitalize()}. A pipeline runs at its slowest stage's pace: move layers off "
            "that stage, or check its devices.",
        )
    yield from _lost_time(facts, frames)
    yield from left_out_findings(frames["left_out"])
    yield from _assumptions(facts)


def activity_in_words(reason: Mapping[str, Any]) -> str:
    name = shorten(reason["name"], 70)
    words = f"the kernel {name}" if reason["kind"] == "kernel" else name
    return f"{words} at {reason['where']}" if reason["where"] else words


def _why(rank: int, reasons: pd.DataFrame) -> str:
    own = reasons[reasons["rank"] == rank].head(2).to_dict("records")
    if not own:
        return "No kernel, op or gap takes it longer than its peers."
    spent = (
        f"{duration(one['seconds'])} in {activity_in_words(one)}, "
        f"to its peers' {duration(one['peer_seconds'])}"
        for one in own
    )
    return f"In such a step it spends {'; and '.join(spent)}. {_FIXES[own[0]['kind']]}"


def _late_ranks(facts: ProfileFacts, frames: Frames) -> Iterator[Finding]:
    late = frames["steps"][frames["steps"]["is_late"]]

    def described(rank: int) -> str:
        own = late[late["rank"] == rank]
        when = f"{len(own):,} of {counted(len(facts.steps), 'step')}"
        delay = duration(own["caused_seconds"].mean())
        return (
            f"Rank {rank} holds its peers up by {delay} in {when}. {_why(rank, frames['reasons'])}"
        )

    for at, rank in enumerate(facts.stragglers[:MOST_NAMED], start=1):
        rest = facts.stragglers[at:] if at == MOST_NAMED else []
        more = f" For {some_ranks(rest)}, see report.steps and report.reasons." if rest else ""
        yield Finding("straggler", "warning", described(rank) + more)
    if facts.pattern == "moving":
        yield Finding(
            "moving-straggler",
            "warning",
            f"Different ranks are late in different steps ({some_ranks(facts.late_ranks)}), which "
            "points to uneven batches or garbage collection, and not to one machine. "
            + described(facts.late_ranks[0]),
        )
    elif facts.pattern == "once":
        yield Finding(
            "late-once",
            "info",
            f"{described(facts.late_ranks[0])} Profile more steps to see whether it recurs.",
        )


def _lost_time(facts: ProfileFacts, frames: Frames) -> Iterator[Finding]:
    shares = _shares(frames["steps"])
    if (moving := shares["exposed"] - shares["waiting"]) >= NOTABLE_SHARE and facts.on_gpu:
        unseen = " That includes any wait for a rank with no trace." * bool(facts.missing)
        yield Finding(
            "communication-exposed",
            "info",
            f"{moving:.0%} of a step is communication with no compute beside it.{unseen} Overlap "
            "it with compute, or move fewer bytes.",
        )
    if shares["idle"] >= NOTABLE_SHARE and facts.on_gpu:
        yield Finding(
            "device-idle",
            "info",
            f"The GPUs are idle for {shares['idle']:.0%} of a step. See report.activities for "
            "what the host does meanwhile.",
        )
    rates = frames["bandwidth"]
    is_slow = rates["bus_bandwidth"] < SLOW_SHARE * rates["hardware_bandwidth"]
    slow = rates[is_slow & ~rates["is_lower_bound"]]
    if len(slow):
        worst = slow.loc[(slow["bus_bandwidth"] / slow["hardware_bandwidth"]).idxmin()]
        more = f" See report.bandwidth for {len(slow) - 1:,} more under half." * (len(slow) > 1)
        yield Finding(
            "low-bandwidth",
            "warning",
            f"The {worst['op']} of {worst['group']} attains {rate(worst['bus_bandwidth'])}, where "
            f"{rate(worst['hardware_bandwidth'])} is estimated for {facts.hardware}.{more} Check "
            "those links with nccl-tests.",
        )


def _assumptions(facts: ProfileFacts) -> Iterator[Finding]:
    if facts.missing:
        yield Finding(
            "files-missing",
            "warning",
            f"There is no trace of {some_ranks(facts.missing)}. A straggler there would go "
            "unseen, and the wait for it would count as communication.",
        )
    if 0 < facts.matched_events < 0.9 * facts.events or facts.guessed_groups:
        words = []
        if facts.guessed_groups:
            words.append("The traces name no group for a collective, so it is told from its times.")
        if facts.matched_events < facts.events:
            words.append(
                f"{facts.matched_events:,} of {counted(facts.events, 'collective')} were found in "
                "a peer's trace too. Only those count towards lateness and waiting."
            )
        yield Finding("collectives-unmatched", "info", " ".join(words))
    if facts.messages and facts.matched_events:
        yield Finding(
            "messages-unmatched",
            "info",
            f"{facts.messages:,} sends and receives are not paired, so a wait in one counts as "
            "communication, and a slow pipeline stage shows only in its compute.",
        )
    if not facts.has_steps:
        yield Finding(
            "no-steps",
            "info",
            "A trace marks no steps, so all of it counts as one. Give the profiler a schedule, and "
            "call its step() after each.",
        )
    if facts.late_ranks and not facts.has_stacks:
        yield Finding(
            "no-stacks",
            "info",
            "The traces hold no stacks, so no source line can be named. Profile with "
            "with_stack=True.",
        )
