"""The first place where ranks that should have issued the same collective did not."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from shardviz.programs.lines import label, line_at
from shardviz.programs.pytorch.entries import Channel, Issued, ending, only
from shardviz.report import Finding
from shardviz.text import listed, name_ranks

Journals = Mapping[int, Sequence[Any]]  # by rank


@dataclass(frozen=True)
class Parting:
    headline: str
    finding: Finding
    table: pd.DataFrame


def by_channel(journals: Journals) -> dict[Channel | None, dict[int, list[tuple[int, Issued]]]]:
    """Each rank's calls on each channel, with their places among all its calls."""
    channels: dict[Channel | None, dict[int, list[tuple[int, Issued]]]] = {}
    for rank, entries in journals.items():
        for order, call in enumerate(only(Issued, entries)):
            channels.setdefault(call.channel, {}).setdefault(rank, []).append((order, call))
    return channels


def first_parting(journals: Journals, failure: str) -> Parting | None:
    """`failure` says how the run ended, in case the ranks did not stop by themselves."""
    channels = by_channel(journals)
    from_anyone = channels.pop(None, {})
    returned = {rank for rank, entries in journals.items() if ending(entries) == "returned"}
    found = []
    for channel, made in channels.items():
        assert channel is not None
        if channel.name == "pair" and channel.members[1] in from_anyone:
            continue
        lists = {rank: made.get(rank, []) for rank in channel.members if rank in journals}
        for index in range(max(map(len, lists.values()))):
            there = {rank: calls[index] for rank, calls in lists.items() if index < len(calls)}
            absent = lists.keys() - there.keys()
            calls = {rank: call for rank, (_, call) in there.items()}
            misfit = _misfit(channel, calls)
            differ = bool(misfit) or len({call.signature for call in calls.values()}) > 1
            if differ or absent:
                # An absent rank that is only held up elsewhere is a consequence, not the cause.
                is_sure = differ or bool(absent & returned)
                order = min(order for order, _ in there.values())
                found.append((not is_sure, order, calls, absent, misfit))
                break
    if not found:
        return None
    is_unsure, order, calls, absent, misfit = min(found, key=lambda one: one[:2])
    if misfit:
        calls = {rank: calls[rank]._replace(signature=words) for rank, words in misfit.items()}
    return _describe(
        journals, calls, set() if misfit else absent, order, failure if is_unsure else ""
    )


def _misfit(channel: Channel, calls: dict[int, Issued]) -> dict[int, str]:
    """A sender and a receiver that disagree on the size of a message, each in words."""
    if channel.name == "pair" and len(calls) == 2:
        sent, room = (calls[rank].tensor.bytes for rank in channel.members)
        words = f"of {sent:,} bytes", f"of {room:,} bytes"
        return dict(zip(channel.members, words, strict=True)) if sent > room else {}
    ends = [
        (channel.members.index(rank), rank, call.pieces)
        for rank, call in calls.items()
        if call.pieces and {*map(len, call.pieces)} == {len(channel.members)}
    ]
    for (i, sender, out), (j, receiver, back) in itertools.permutations(ends, 2):
        if out.sent[j] != back.expected[i]:
            return {
                sender: f"all_to_all with {out.sent[j]:,} bytes for rank {receiver}",
                receiver: f"all_to_all expecting {back.expected[i]:,} bytes from rank {sender}",
            }
    return {}


def _describe(
    journals: Journals, calls: dict[int, Issued], absent: set[int], order: int, failure: str
) -> Parting:
    deeds: dict[tuple[str, str, str], list[int]] = {}
    for rank in sorted([*calls, *absent]):
        last = calls.get(rank) or next(reversed(only(Issued, journals[rank])), None)
        if rank not in calls and ending(journals[rank]) == "returned":
            deed = "returned", "", ""
        elif last is None:
            deed = "issued nothing", "", ""
        else:
            where = line_at(*last.site.place)
            verb = "issued" if rank in calls else "got no further than"
            deed = f"{verb} {_words(last)}", label(where), where.code
        deeds.setdefault(deed, []).append(rank)
    # The odd ones out come first.
    rows = [(name_ranks(r), *deed) for deed, r in sorted(deeds.items(), key=lambda d: len(d[1]))]
    told = [f"{ranks} {did}{f' at {where}' if where else ''}" for ranks, did, where, _ in rows]
    message = (
        f"At collective {order + 1:,}, {listed(told, 4)}. {failure + ' ' if failure else ''}"
        "Every rank of a group must issue the same collectives, in the same order."
    )
    return Parting(
        f"The ranks part at collective {order + 1:,}: {told[0]}, unlike {rows[-1][0]}",
        Finding("ranks-part", "error", message),
        pd.DataFrame(rows, columns=["ranks", "did", "where", "code"]),
    )


def _words(call: Issued) -> str:
    if call.kind in ("send", "recv") and call.channel:
        sender, receiver = call.channel.members
        way = f"to {receiver}" if call.kind == "send" else f"from {sender}"
        return " ".join(filter(None, [call.kind, call.signature, way]))
    return call.kind if call.kind == "recv" else f"{call.signature} on {call.axes[0]}"
