"""Which ends of which edges are split."""

from collections.abc import Collection
from typing import Any

from shardviz.errors import InputError, unknown
from shardviz.splits.ids import NODE, is_edge_type

EdgeType = tuple[str, str, str]  # source type, relation, destination type
PLAIN_EDGE: EdgeType = (NODE, "to", NODE)
ANCHORS = {"both": (0, 1), "src": (0,), "dst": (1,)}


def anchored_ends(anchor: Any) -> tuple[int, ...]:
    """0 for sources and 1 for destinations."""
    if not isinstance(anchor, str) or anchor not in ANCHORS:
        raise unknown("anchor", anchor, ANCHORS)
    return ANCHORS[anchor]


def checked_edge_type(key: Any) -> EdgeType:
    if not is_edge_type(key):
        raise InputError(
            f"{key!r} is not an edge type. Write (source type, relation, destination type), "
            "such as ('user', 'buys', 'item')."
        )
    return key[0], key[1], key[2]


def supervised(supervision: Any, edge_types: Collection[EdgeType]) -> list[EdgeType]:
    """The edge types whose anchors are split: all of them, unless some are named."""
    if supervision is None:
        return list(edge_types)
    many = isinstance(supervision, list | tuple | set) and not is_edge_type(supervision)
    named = [checked_edge_type(one) for one in (supervision if many else [supervision])]
    if not named:
        raise InputError("supervision= is empty, so nothing would be split. Name an edge type.")
    for one in named:
        if one not in edge_types:
            raise unknown("supervision edge type", one, edge_types)
    return named
