"""From the arguments of `analyze` to what each rank is sent."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from shardviz.checks import whole
from shardviz.errors import InputError, unknown
from shardviz.runtime import PerRank, Team, team_for
from shardviz.splits.anchors import anchored_ends
from shardviz.splits.ids import Ids
from shardviz.splits.inputs import libraries
from shardviz.splits.inputs.graphs import GraphReader, attribute_labels, node_values
from shardviz.splits.inputs.listing import Piece, Read, deal_all, lifted
from shardviz.splits.inputs.partition import Partition
from shardviz.splits.on_rank.reading import Study
from shardviz.splits.rule import Rule
from shardviz.text import dtype_name

DTYPES = ("int32", "int64")


@dataclass(frozen=True, eq=False)
class Job:
    team: Team
    shares: list[list[Piece]]
    study: Study

    def run(self, function: Any, *arguments: Any, label: str) -> list[Any]:
        return self.team.run(function, self.shares, self.study, *arguments, label=label)


def prepare(given: Mapping[str, Any]) -> Job:
    """Check all that can be checked before ranks work, and deal out the input."""
    edges, nodes, labels = (lifted(given[name]) for name in ("edges", "nodes", "labels"))
    team = team_for(given["ranks"], edges, nodes, labels)
    with team.checking():
        study = _study(given, team)
        reader = GraphReader(
            *(given[name] for name in ("column", "src", "dst", "anchor", "supervision"))
        )
        _check_inputs(edges, nodes, reader, study.partition, team)
        reads: list[Read] = [
            (edges, reader.anchored_edges) if nodes is None else (nodes, reader.nodes)
        ]
        graph = nodes if _is_graph(nodes) else edges
        if nodes is not None and graph is not None:
            reads.append((graph if edges is None else edges, reader.edges))
        return Job(team, deal_all(team, reads + label_reads(labels, graph)), study)


def label_reads(labels: Any, graph: Any) -> list[Read]:
    """The labels that were given, or else those that a graph object carries."""
    is_name = isinstance(labels, str) and "." not in labels and os.sep not in labels
    if _is_graph(graph) and (labels is None or is_name):
        return [(graph, partial(attribute_labels, attribute=labels))]
    return [] if labels is None else [(labels, node_values)]


def _is_graph(data: Any) -> bool:
    return libraries.is_graph(data[0] if isinstance(data, PerRank) else data)


def _study(given: Mapping[str, Any], team: Team) -> Study:
    rule = Rule(*(given[name] for name in ("method", "val", "test", "hash", "seed")))
    if given["batch_size"] is not None:
        whole("batch_size", given["batch_size"])
    world_size = team.world_size(given["world_size"])
    partition = Partition.of(world_size, given["deal"], given["partition"])
    return Study(rule, partition, _id_dtype(given["dtype"]), _focus(given["focus"]))


def _check_inputs(
    edges: Any, nodes: Any, reader: GraphReader, partition: Partition, team: Team
) -> None:
    if edges is None and nodes is None:
        raise InputError("There is nothing to split. Pass edges= or nodes=.")
    anchored_ends(reader.anchor)
    if nodes is None and reader.column is not None:
        raise InputError(
            "column= names a column of nodes, but only edges were given. Pass the table as nodes=, "
            "or name the edges' columns with src= and dst=."
        )
    if edges is None and (reader.src is not None or reader.dst is not None):
        raise InputError(
            "src= and dst= name columns of edges, but only nodes were given. Pass the table as "
            "edges=, or name the nodes' column with column=."
        )
    if nodes is not None and (reader.anchor != "both" or reader.supervision is not None):
        raise InputError(
            "anchor= and supervision= choose nodes from edges, but nodes= already lists them. "
            "Leave out one or the other."
        )
    is_divided = team.in_job or isinstance(edges if nodes is None else nodes, PerRank)
    if is_divided and partition.deal == "slices" and partition.world_size != team.size:
        raise InputError(
            f"The input is already divided among {team.size} ranks, so it has no slices for "
            f"world_size={partition.world_size}. Pass deal='src' or deal='dst' to divide it anew."
        )


def _id_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype_name(dtype)
    if name not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    return name


def listed_ids(values: Any, name: str) -> Ids:
    """One id or many, on the CPU."""
    if isinstance(values, torch.Tensor):
        values = values.cpu().reshape(-1) if values.ndim == 0 else values.cpu()
    return Ids.of([values] if np.isscalar(values) else values, name)


def _focus(focus: Any) -> dict[str | None, Ids]:
    typed = {} if focus is None else focus if isinstance(focus, Mapping) else {None: focus}
    return {name: listed_ids(ids, "focus") for name, ids in typed.items()}
