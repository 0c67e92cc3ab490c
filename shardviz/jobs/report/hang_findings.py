"""A hang in words: its headline, each cause with its fix, and what the dumps leave open."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from shardviz.jobs.model.names import some_ranks
from shardviz.jobs.report.facts import HangFacts
from shardviz.jobs.report.files import left_out_findings
from shardviz.report import Finding
from shardviz.text import counted, listed

Frames = Mapping[str, pd.DataFrame]
MOST_CAUSES = 4  # of one kind, each with a finding of its own

# Of one rank, and of several.
_VERDICTS = {
    "host": ("its host code is stuck or has left", "their host code is stuck or has left"),
    "device": ("its device is stuck", "their devices are stuck"),
    "died": ("it left no dump, and probably died", "they left no dumps, and probably died"),
    "mismatch": ("a collective mismatch",) * 2,
    "deadlock": ("a deadlock",) * 2,
}
_CODES = {
    "host": "host-stuck",
    "device": "device-stuck",
    "died": "rank-died",
    "mismatch": "mismatched-collective",
    "deadlock": "deadlock",
    "network": "network-suspected",
    "undecided": "hang-undecided",
}
_FIXES = {
    "host": "Look for a data loader, a lock or a branch there; `py-spy dump` shows the line.",
    "device": "Check that GPU: its Xid errors in `dmesg`, and any kernel that may never end.",
    "died": "Read that rank's log, and its host's, for a crash or a kill for memory.",
    "mismatch": "Make every member issue the same collectives, with the same sizes and dtypes.",
    "deadlock": "Issue these ops in the same order on every rank.",
    "network": "Check the links between their hosts, and run with NCCL_DEBUG=INFO.",
    "undecided": "Dump every rank at one moment, once the job has hung.",
}


def _sentence(words: str) -> str:
    return words[:1].upper() + words[1:]


def hang_headline(facts: HangFacts, frames: Frames) -> str:
    causes, culprits = frames["causes"], facts.culprits
    if culprits:
        blamed = causes[causes["cause"].isin([*_VERDICTS])]
        kinds, first = [*dict.fromkeys(blamed["cause"])], blamed.iloc[0]
        who = _sentence(some_ranks(culprits))
        if len(kinds) > 1:
            return f"{who} hung the job, in {len(kinds)} ways: {listed(kinds)}"
        verdict = _VERDICTS[kinds[0]][len(culprits) > 1]
        if kinds == ["mismatch"]:
            verdict += f" at {first['where'] or first['op']}"
            if first["doubt"]:
                return f"{who} disagree: {verdict}"
        is_inferred = kinds != ["died"] and (blamed["doubt"] != "").all()
        return f"{who} {'probably ' * int(is_inferred)}hung the job: {verdict}"
    if (causes["cause"] == "undecided").any():
        suspects = {rank for ranks in causes["ranks"] for rank in ranks}
        return f"The dumps cannot decide who hung the job; the waits end at {some_ranks(suspects)}"
    if len(causes):
        first = causes.iloc[0]
        if first["doubt"] or not facts.is_world_known:
            return f"No rank with a dump is to blame: all wait alike in {first['op']}"
        return f"No rank is to blame: all wait alike in {first['op']}, so suspect the network"
    if len(frames["waits"]):
        return "No hang shows in these dumps: the job seems to have been running"
    if not facts.entries:
        return "No hang shows in these dumps: they hold no ops"
    return "No hang shows in these dumps: none has an unfinished op"


def hang_findings(facts: HangFacts, frames: Frames) -> Iterator[Finding]:
    for kind, causes in frames["causes"].groupby("cause", sort=False):
        for at, cause in enumerate(causes.head(MOST_CAUSES).to_dict("records"), start=1):
            words = _cause_in_words(cause, frames["ranks"])
            if at == min(len(causes), MOST_CAUSES):
                if len(causes) > at:
                    words += f" See report.causes for {len(causes) - at:,} more of this kind."
                words += f" {_FIXES[kind]}"
            is_aside = kind == "undecided" and facts.culprits
            yield Finding(_CODES[kind], "warning" if is_aside else "error", words)
    for words in facts.earlier_mismatches[:MOST_CAUSES]:
        yield Finding(
            "other-mismatch",
            "warning",
            f"{words}. No wait ends there, but it can corrupt data, or be what began the hang.",
        )
    yield from left_out_findings(frames["left_out"])
    yield from _assumptions(facts, frames)


def _cause_in_words(cause: Mapping[str, Any], ranks: pd.DataFrame) -> str:
    words, own = cause["evidence"], cause["ranks"]
    if cause["cause"] in ("host", "device", "died"):
        words = _sentence(f"{'each of ' * (len(own) > 1)}{some_ranks(own)} {words}")
    words += "."
    if cause["where"]:
        words += f" The call is at {cause['where']}."
    if cause["cause"] == "host" and (last := ranks.iloc[own[0]])["op"] and not last["unfinished"]:
        at = f", at {last['where']}" if last["where"] else ""
        words += f" Rank {own[0]} last finished {last['op']} #{last['sequence']}{at}."
    return f"{words} {cause['doubt']}".strip()


def _assumptions(facts: HangFacts, frames: Frames) -> Iterator[Finding]:
    has_causes = len(frames["causes"]) > 0
    if unblamed := sorted(set(facts.missing) - set(facts.culprits)):
        words = "A fault there would go unseen. Add the files, if they exist."
        if not has_causes and facts.backend == "gloo":
            words = "gloo marks an op that failed as finished, so if the job failed, look there."
        yield Finding(
            "files-missing", "warning", f"There is no dump of {some_ranks(unblamed)}. {words}"
        )
    if not facts.entries:
        yield Finding(
            "nothing-recorded",
            "warning",
            "The dumps hold no ops. Either all had finished and only unfinished ones were dumped, "
            "or recording was off: set TORCH_FR_BUFFER_SIZE=2000 before the job starts.",
        )
    if facts.timed_out:
        yield Finding(
            "timed-out",
            "info",
            f"gloo marks an op that failed as finished. One on {some_ranks(facts.timed_out)} is "
            "taken to have failed, since its members did not all issue it alike. That assumes that "
            "every dump was written after the job had stopped.",
        )
    if facts.outdated:
        yield Finding(
            "dumps-apart",
            "info",
            f"Peers completed collectives that the dump of {some_ranks(facts.outdated)} does not "
            "hold, so the dumps are of different moments.",
        )
    if facts.is_brief and has_causes:
        yield Finding(
            "brief-wait",
            "info",
            "The files were written within 5 s of the start of these waits. If the job was only "
            "slow, a second set of dumps will show that it has moved on.",
        )
    unknown = []
    if not facts.is_world_known:
        unknown.append(f"the job is taken to have {counted(len(frames['ranks']), 'rank')}")
    if facts.unlisted_groups:
        unknown.append(f"the members of {listed(facts.unlisted_groups, 3)} to be those seen there")
    if unknown and facts.entries:
        words = ", and ".join(unknown)
        if facts.is_world_known:
            words = words.replace(" to be ", " are taken to be ")
        yield Finding(
            "members-unlisted",
            "info",
            f"The dumps list no members, so {words}. Pass world_size= or groups= if that is wrong.",
        )
    if has_causes and not facts.has_frames:
        yield Finding(
            "no-stacks",
            "info",
            "The dumps hold no stacks, so no source line can be named. Dump as a pickle, with "
            "TORCH_INCLUDE_STACK_TRACE=1.",
        )
