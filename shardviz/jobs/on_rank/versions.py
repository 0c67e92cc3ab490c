"""Bringing the flight-recorder dumps of torch 2.2 to 2.5 into the format of 2.6 and later.

Up to 2.3, a group has only the rank's own id for it, and one counter serves all its ops. In 2.4 and
2.5, a batch of sends and receives still takes a number among the collectives.
"""

from collections import Counter
from typing import Any

from shardviz.jobs.model.names import MESSAGES, kind_of, some_ranks
from shardviz.jobs.on_rank.files import Unreadable

RawDump = dict[str, Any]
RawEntry = dict[str, Any]
_TODAY = {"record_id", "collective_seq_id", "p2p_seq_id", "is_p2p", "process_group"}


def in_todays_format(dump: Any) -> RawDump:
    if isinstance(dump, list) and dump and all(_is_of_2_2(entry) for entry in dump):
        if any(entry["pg_id"] for entry in dump):
            raise Unreadable("is of torch 2.2, which does not tell who is in which group")
        dump = {"version": "0", "entries": dump}
    if not isinstance(dump, dict) or not ("pg_config" in dump or {"version", "entries"} <= {*dump}):
        raise Unreadable("is not a flight-recorder dump", True)
    entries, config = dump.get("entries") or [], dump.get("pg_config") or {}
    names = {0: ("0", "default_pg")}
    if any(isinstance(one, list) for one in config.values()):
        names |= _names_by_members({int(key): one for key, one in config.items() if int(key)})
        dump["pg_config"] = {
            names[int(key)][0]: {"desc": names[int(key)][1], "ranks": ranks}
            for key, ranks in config.items()
        }
    if entries and not (entries[0].keys() >= _TODAY and _is_pair(entries[0]["process_group"])):
        for at, entry in enumerate(entries):
            entry.setdefault("record_id", at + 1)  # so not known to be whole
            entry.setdefault("collective_seq_id", entry.get("seq_id"))
            entry.setdefault("p2p_seq_id", 0)
            entry.setdefault("is_p2p", kind_of(entry["profiling_name"]) in MESSAGES)
            entry.setdefault("time_created_ns", 1000 * entry.get("time_created_us", 0))
            if "process_group" not in entry:
                entry["process_group"] = names[entry["pg_id"]]
            elif not _is_pair(entry["process_group"]):
                entry["process_group"] = (entry["process_group"], "")
    return dump


def _is_of_2_2(entry: Any) -> bool:
    return isinstance(entry, dict) and {"pg_id", "seq_id"} <= entry.keys()


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _names_by_members(members: dict[int, list[int]]) -> dict[int, tuple[str, str]]:
    """Ranks give a group different ids, but make those with equal members in the same order."""
    seen: Counter[tuple[int, ...]] = Counter()
    names = {}
    for local_id, ranks in sorted(members.items()):
        seen[(*ranks,)] += 1
        turn = seen[(*ranks,)]
        names[local_id] = (f"{turn} " * (turn > 1) + f"of {some_ranks(ranks)}", "")
    return names


def ends_batch(entry: RawEntry) -> bool:
    return entry.get("profiling_name", "").endswith(":coalesced")


def separate_counters(entries: list[RawEntry]) -> bool:
    """Number one group's messages on their own. Returns whether they were among its collectives."""
    messages = [at for at, entry in enumerate(entries) if entry["is_p2p"]]
    ends = [
        after
        for at in messages
        for after in entries[at + 1 : at + 2]
        if not after["is_p2p"]
        and ends_batch(after)
        and after["collective_seq_id"] == entries[at]["collective_seq_id"]
    ]
    if not ends and all(entries[at]["p2p_seq_id"] for at in messages):
        return False
    for entry in ends:
        entry["is_p2p"] = True
    collective = message = 0
    for entry in entries:
        if entry["is_p2p"]:
            message = entry["collective_seq_id"] + entry["p2p_seq_id"]
        else:
            collective = entry["collective_seq_id"]
        entry["collective_seq_id"], entry["p2p_seq_id"] = collective, message
    return True
