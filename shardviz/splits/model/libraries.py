"""Graphs from networkx and PyG, as plain ids. Neither library is imported here."""

import sys
from numbers import Integral
from typing import Any

import torch

from shardviz.errors import InputError
from shardviz.splits.model.graph import NODE, PLAIN_EDGE, EdgeType


def _is_from(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_networkx(value: Any) -> bool:
    return _is_from(value, "networkx", "Graph")


def is_pyg(value: Any) -> bool:
    return any(_is_from(value, "torch_geometric.data", name) for name in ("Data", "HeteroData"))


def is_graph(value: Any) -> bool:
    return is_networkx(value) or is_pyg(value)


def node_stores(data: Any) -> dict[str, Any]:
    """PyG's attributes by node type."""
    return dict(data.node_items()) if hasattr(data, "node_types") else {NODE: data}


def edge_stores(data: Any) -> dict[EdgeType, Any]:
    return dict(data.edge_items()) if hasattr(data, "edge_types") else {PLAIN_EDGE: data}


def global_ids(data: Any, node_type: str, positions: torch.Tensor) -> torch.Tensor:
    """A sampled subgraph numbers its nodes anew, and keeps their ids in `n_id`."""
    store = node_stores(data).get(node_type, {})
    return store["n_id"][positions] if "n_id" in store else positions


def global_edges(data: Any, edge_type: EdgeType, edges: torch.Tensor) -> list[torch.Tensor]:
    return [global_ids(data, edge_type[2 * end], edges[end]) for end in (0, 1)]


def _with_plain_ids(graph: Any) -> Any:
    for node in graph:
        if not isinstance(node, Integral | str):
            raise InputError(
                f"The graph has the node {node!r}, but ids must be integers or strings. "
                "Relabel it, as networkx.convert_node_labels_to_integers does."
            )
    return graph


def graph_nodes(graph: Any) -> dict[str, Any]:
    if is_networkx(graph):
        return {NODE: list(_with_plain_ids(graph))}
    return {
        name: store["n_id"] if "n_id" in store else torch.arange(store.num_nodes or 0, device="cpu")
        for name, store in node_stores(graph).items()
    }


def graph_edges(graph: Any) -> dict[EdgeType, Any]:
    if is_networkx(graph):
        return {PLAIN_EDGE: list(_with_plain_ids(graph).edges())}
    return {
        edge_type: global_edges(graph, edge_type, store["edge_index"])
        for edge_type, store in edge_stores(graph).items()
        if "edge_index" in store
    }


def graph_labels(graph: Any, attribute: str | None) -> dict[str, tuple[Any, Any]]:
    """(nodes, labels) by type, from a node attribute; by default PyG's `y`, if it holds classes."""
    if is_networkx(graph):
        pairs = graph.nodes(data=attribute) if attribute else ()
        known = {node: label for node, label in pairs if label is not None}
        found = {NODE: (list(known), list(known.values()))} if known else {}
    else:
        nodes, name = graph_nodes(graph), attribute or "y"
        found = {
            node_type: (nodes[node_type], store[name].flatten())
            for node_type, store in node_stores(graph).items()
            if name in store and _is_class_of_each(store[name], len(nodes[node_type]))
        }
    if attribute and not found:
        raise InputError(
            f"labels={attribute!r} is no attribute that gives this graph's nodes a class each. "
            "Name one that does, or pass the labels themselves."
        )
    return found


def _is_class_of_each(values: Any, nodes: int) -> bool:
    is_whole = isinstance(values, torch.Tensor) and not values.is_floating_point()
    return is_whole and values.shape in ((nodes,), (nodes, 1))
