"""What each rank runs for `analyze`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardviz.collectives import all_gather, broadcast, rank_and_size
from shardviz.collectives.groups import Group
from shardviz.splits.arrays import find
from shardviz.splits.hashing import Hashed, widest
from shardviz.splits.inputs.listing import Piece
from shardviz.splits.on_rank import sampling
from shardviz.splits.on_rank.ledger import Decision, Ledger, decide
from shardviz.splits.on_rank.neighbourhood import Edge, Node, neighbourhood
from shardviz.splits.on_rank.reading import Reading, Study
from shardviz.splits.rule import SPLITS

MOST_SEEDS = 5


def check(reading: Reading, node_type: str) -> tuple[Decision, Ledger]:
    """On every rank: split one type's nodes, and have their owners compare."""
    study, dtype = reading.study, reading.dtypes[node_type]
    held = {holder: keys.to(dtype) for holder, keys in reading.held[node_type].take().items()}
    decision = decide(held, study.rule, reading.device, reading.group)
    del held
    return decision, Ledger(decision.claims, study.partition.world_size, len(SPLITS), reading.group)


def survey(pieces: Sequence[Piece], study: Study, *, group: Group) -> dict[str, Any]:
    """This rank's part of the report."""
    reading = Reading(pieces, study, group)
    checked = {name: check(reading, name) for name in reading.held}
    seeds = _seeds(reading, {name: ledger for name, (_, ledger) in checked.items()})
    edges = neighbourhood(reading.edges, seeds, group)
    drawn = list(dict.fromkeys([*seeds, *(node for edge in edges for node in edge)]))
    spelled = _spelled(reading, drawn)
    is_first = rank_and_size(group)[0] == 0
    return {
        "types": {name: _summary(reading, name, *pair, drawn) for name, pair in checked.items()},
        "seeds": [(node[0], spelled[node]) for node in seeds],
        "edges": _edge_rows(edges, spelled) if is_first else [],
        "kept_edges": sum(len(one.ends[0]) for one in reading.edges),
        "has_all_edges": reading.has_all_edges,
        "known_nodes": reading.known_nodes,
        **reading.remarks(),
    }


def _seeds(reading: Reading, ledgers: dict[str, Ledger]) -> list[Node]:
    """Where the picture of the graph starts: at the nodes asked about, or else at conflicts."""
    most = max(1, MOST_SEEDS // max(1, len(ledgers)))
    asked = broadcast({name: reading.focus(name)[:most] for name in ledgers}, 0, reading.group)
    seeds = []
    for name, ledger in ledgers.items():
        keys = asked[name].to(reading.device)
        if any(map(len, asked.values())):
            is_known = torch.stack(all_gather(find(ledger.nodes, keys)[1], reading.group)).any(
                dim=0
            )
            seeds += [(name, key) for key in keys[is_known].tolist()]
        else:
            seeds += [(name, key) for key in ledger.telling_conflicts(most)]
    return seeds


def _keys_of(nodes: Sequence[Node], node_type: str, device: torch.device) -> Tensor:
    keys = [key for name, key in nodes if name == node_type]
    return torch.tensor(keys, dtype=torch.int64, device=device)


def _spelled(reading: Reading, nodes: Sequence[Node]) -> dict[Node, Any]:
    spelled: dict[Node, Any] = {}
    for name, names in reading.names.items():
        keys = _keys_of(nodes, name, reading.device)
        ids = names.spell(keys, reading.group).tolist()
        spelled |= {(name, key): one for key, one in zip(keys.tolist(), ids, strict=True)}
    return spelled


def _edge_rows(edges: Sequence[Edge], spelled: dict[Node, Any]) -> list[tuple[Any, ...]]:
    return [(src[0], spelled[src], dst[0], spelled[dst]) for src, dst in edges]


def _summary(
    reading: Reading, name: str, decision: Decision, ledger: Ledger, drawn: Sequence[Node]
) -> dict[str, Any]:
    group, names = reading.group, reading.names[name]
    windows = sampling.windows(decision, sum(all_gather(len(ledger.nodes), group)), group)
    wanted = [sampling.sample(reading, name, ledger, windows)]
    if rank_and_size(group)[0] == 0:
        wanted += [_keys_of(drawn, name, reading.device), reading.focus(name)]
    is_narrow = reading.dtypes[name] == torch.int32
    summary = {
        **ledger.summary(names),
        "form": "int32" if is_narrow else "int64" if names.form == "int32" else names.form,
        "extent": decision.extent,
        "thresholds": {holder: tuple(one) for holder, one in decision.thresholds.items() if one},
        "windows": windows,
        "members": sampling.describe(reading, name, decision, torch.cat(wanted)),
        "moved_as_int64": _moved_as_int64(reading, ledger) if is_narrow else 0,
    }
    if name in reading.labels:
        summary |= reading.labels[name].count(ledger, SPLITS, group)
    return summary


def _moved_as_int64(reading: Reading, ledger: Ledger) -> int:
    """How many of this owner's int32 ids "gigl" would split otherwise as int64."""
    rule = reading.study.rule
    if rule.method != "gigl" or rule.hash is not None:
        return 0
    hashed = Hashed(ledger.nodes, rule)
    labels, _ = hashed.label(widest(all_gather(hashed.extent, reading.group)))
    return int(((ledger.masks >> labels) & 1 == 0).sum())
