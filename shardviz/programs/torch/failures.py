"""A trace that stopped: at a collective mismatch, or at heads that a mesh does not divide."""

import dataclasses

import pandas as pd

from shardviz.comm.kinds import Kind
from shardviz.comm.mismatch import Mismatch, mismatches
from shardviz.errors import RankError
from shardviz.programs.model.lines import label, line_at
from shardviz.programs.model.program import Program
from shardviz.programs.torch.journal import CallEntry, Journals, ending, only
from shardviz.programs.torch.program import JournalMerger
from shardviz.report import Finding
from shardviz.text import listed, name_ranks


def stopped_program(journals: Journals, error: RankError, fake_size: int | None) -> Program | None:
    """The program as far as it got, if its sharding stopped it, and not some other mistake."""
    how = "" if error.rank is None else ending(journals[error.rank])
    if how == "raised":
        return None
    program, failure = JournalMerger(journals, fake_size).program(), str(error).splitlines()[0]
    if how == "uneven":
        where = label(program.uneven_splits[-1].where)
        headline = f"The program stops at {where}: its heads do not divide the mesh"
        finding, tables = Finding("program-stopped", "error", failure), {}
    elif not fake_size and (mismatch := _first_mismatch(journals)):
        headline, finding, table = _described(mismatch, journals, failure)
        tables = {"parting": table}  # the frame's released name
    else:
        return None
    findings = [finding, *program.findings]
    return dataclasses.replace(program, stopped=headline, findings=findings, tables=tables)


def _first_mismatch(journals: Journals) -> Mismatch | None:
    calls = {rank: [one.call for one in only(CallEntry, own)] for rank, own in journals.items()}
    returned = {rank for rank, own in journals.items() if ending(own) == "returned"}
    return next(iter(mismatches(calls, returned)), None)


def _described(
    mismatch: Mismatch, journals: Journals, failure: str
) -> tuple[str, Finding, pd.DataFrame]:
    """`failure` says how the run ended, in case the ranks did not stop by themselves."""
    actions: dict[tuple[str, str, str], list[int]] = {}
    for rank in sorted([*mismatch.signatures, *mismatch.absent]):
        actions.setdefault(_action(rank, mismatch, journals), []).append(rank)
    # The odd ones out come first.
    by_size = sorted(actions.items(), key=lambda item: len(item[1]))
    rows = [(name_ranks(ranks), *action) for action, ranks in by_size]
    told = [f"{ranks} {did}{f' at {where}' if where else ''}" for ranks, did, where, _ in rows]
    number, cause = mismatch.position + 1, "" if mismatch.is_certain else f"{failure} "
    message = (
        f"At collective {number:,}, {listed(told, 4)}. {cause}"
        "Every rank of a group must issue the same collectives, in the same order."
    )
    return (
        f"Collective mismatch at collective {number:,}: {told[0]}, unlike {rows[-1][0]}",
        Finding("ranks-part", "error", message),
        pd.DataFrame(rows, columns=["ranks", "did", "where", "code"]),
    )


def _action(rank: int, mismatch: Mismatch, journals: Journals) -> tuple[str, str, str]:
    """What a rank did, where, and that line's code."""
    issued = only(CallEntry, journals[rank])
    if rank in mismatch.signatures:
        entry = issued[mismatch.positions[rank]]
        did = f"issued {_words(entry, mismatch.signatures[rank])}"
    elif ending(journals[rank]) == "returned":
        return "returned", "", ""
    elif not issued:
        return "issued nothing", "", ""
    else:
        entry = issued[-1]
        did = f"got no further than {_words(entry, entry.call.signature)}"
    where = line_at(*entry.site.place)
    return did, label(where), where.code


def _words(entry: CallEntry, signature: str) -> str:
    kind, group = entry.call.kind, entry.call.group
    if group is None:
        return kind
    if not group.is_pair:
        return f"{signature} on {entry.axes[0]}"
    sender, receiver = group.members
    way = f"to {receiver}" if kind == Kind.SEND else f"from {sender}"
    return " ".join(filter(None, [kind, signature, way]))
