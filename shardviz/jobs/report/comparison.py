"""What changed between the profiles of two runs."""

from collections.abc import Iterator, Mapping

import pandas as pd

from shardviz.jobs.model.names import some_ranks
from shardviz.jobs.report.facts import ProfileFacts
from shardviz.report import Comparison, Finding, Origin
from shardviz.text import duration

Run = tuple[ProfileFacts, Mapping[str, pd.DataFrame]]


def step_parts(steps: pd.DataFrame) -> pd.DataFrame:
    """For each row of `steps`, the parts that add up to the step."""
    return pd.DataFrame(
        {
            "compute": steps["compute_seconds"],
            "communication": (steps["exposed_seconds"] - steps["waiting_seconds"]).clip(lower=0),
            "waiting": steps["waiting_seconds"],
            "copies": steps["memory_seconds"],
            "idle": steps["idle_seconds"],
        }
    )


def compare_profiles(before: Run, after: Run, origin: Origin) -> Comparison:
    (old, old_frames), (new, new_frames) = runs = before, after
    parts = _side_by_side(
        *(
            pd.concat([pd.Series({"step": facts.step_seconds}), step_parts(frames["steps"]).mean()])
            for facts, frames in runs
        )
    )
    activities = _side_by_side(
        *(frames["activities"].set_index(["kind", "name"])["seconds"] for _, frames in runs)
    ).sort_values("change", key=abs, ascending=False)
    computing = (frames["steps"].groupby("rank")["compute_seconds"].mean() for _, frames in runs)
    frames = {
        "parts": parts.rename_axis("part").reset_index(),
        "activities": activities.reset_index(),
        "compute_by_rank": _side_by_side(*computing, join="inner").reset_index(),
    }
    headline = f"A step goes from {duration(old.step_seconds)} to {duration(new.step_seconds)}"
    if old.step_seconds:
        headline += f" ({new.step_seconds / old.step_seconds - 1:+.0%})"
    if set(old.stragglers) != set(new.stragglers):
        was, now = (some_ranks(one.stragglers) if one.stragglers else "none" for one in (old, new))
        headline += f", and the stragglers from {was} to {now}"
    findings = _differences(old, new, len(old_frames["ranks"]), len(new_frames["ranks"]))
    title = "Time a step, on the mean rank"
    return Comparison(headline, frames, origin, findings=findings, title=title, unit="seconds")


def _side_by_side(*both: pd.Series, join: str = "outer") -> pd.DataFrame:
    before, after = both
    frame = pd.concat({"before": before, "after": after}, axis=1, join=join).astype(float).fillna(0)
    return frame.assign(change=frame["after"] - frame["before"])


def _differences(old: ProfileFacts, new: ProfileFacts, *traced: int) -> Iterator[Finding]:
    unlike = {
        f"one has {traced[0]:,} traces and the other {traced[1]:,}": traced[0] != traced[1],
        "only one ran on GPUs": old.on_gpu != new.on_gpu,
        "only one marks its steps": old.has_steps != new.has_steps,
        "only one recorded stacks, which slows a step": old.has_stacks != new.has_stacks,
    }
    if words := [one for one, holds in unlike.items() if holds]:
        yield Finding("runs-differ", "warning", f"The runs are not alike: {'; '.join(words)}.")
