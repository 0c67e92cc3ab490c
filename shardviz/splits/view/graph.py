"""A small graph laid out, with labels that no dot covers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shardviz.display import Axis, Lines, Mark, Panel, Points, palette
from shardviz.text import shorten

Node = tuple[str, str]  # its type, and its id as text
Places = Mapping[Node, np.ndarray]

MOST_NAMED = 24  # in a graph this small, every node's id is written
HEIGHT = 380
PIXELS = np.array([280, 330])  # of the narrowest picture; a wider one only moves things apart
LETTER, LINE, RING = 7, 14, 13  # pixels: of a label's text, and from a dot's centre to its ring


def laid_out(
    edges: Sequence[tuple[Node, Node]], more: Sequence[Node] = ()
) -> dict[Node, np.ndarray]:
    """Each node's place, between 0 and 1 on both axes."""
    import networkx as nx

    if not edges:
        return {}
    graph = nx.Graph(edges)
    graph.add_nodes_from(more)
    distances = dict(nx.all_pairs_shortest_path_length(graph))
    apart = max(max(row.values()) for row in distances.values()) * 0.6 + 1
    # Left to itself, the layout flings unconnected parts away and leaves each a speck.
    lengths = {a: {b: distances[a].get(b, apart) for b in graph} for a in graph}
    places = np.array(list(nx.kamada_kawai_layout(graph, lengths).values()))
    centred = places - (places.min(axis=0) + places.max(axis=0)) / 2
    return dict(zip(graph, centred / np.ptp(places, axis=0).clip(0.5) + 0.5, strict=True))


def edge_lines(places: Places, edges: Sequence[tuple[Node, Node]], **look: object) -> Lines:
    gap = (np.nan, np.nan)
    x, y = np.array([end for a, b in edges for end in (places[a], places[b], gap)]).T
    return Lines(x, y, **{"colour": palette.MUTED, "width": 0.8, "opacity": 0.5, **look})  # type: ignore[arg-type]


def label_places(places: Places, named: Sequence[Node]) -> Iterator[tuple[Node, np.ndarray, bool]]:
    """For each named node, the nearest free place for its label, and whether that is far off."""
    dots = np.array(list(places.values())) * PIXELS
    taken = np.column_stack([dots, np.full_like(dots, RING * 0.6)])  # centres, and half the sizes
    angles = np.pi / 2 + np.arange(16) * np.pi / 8
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    for node in named:
        half = np.array([LETTER * len(_label(node)), LINE]) / 2
        steps = [directions * (half + RING + further) for further in range(0, 160, 8)]
        tried = places[node] * PIXELS + np.concatenate(steps)
        overlaps = (
            (abs(tried[:, None] - taken[:, :2]) < half + taken[:, 2:]).all(axis=2).sum(axis=1)
        )
        is_outside = (abs(tried - PIXELS / 2) + half > PIXELS * 0.6).any(axis=1)
        best = int((overlaps + len(taken) * is_outside).argmin())
        taken = np.vstack([taken, [*tried[best], *half]])
        yield node, tried[best] / PIXELS, best >= len(directions)


def _label(node: Node) -> str:
    return shorten(node[1], 14)


def panel(
    is_whole: bool, places: Places, marks: Sequence[Mark], named: Sequence[Node], note: str
) -> Panel:
    """The marks, with the named nodes' ids beside them. A line leads to a label that is far off."""
    marks, leaders = list(marks), []
    if labels := list(label_places(places, named)):
        for node, place, is_far in labels:
            if is_far:
                step = place - places[node]
                end = place - step * LINE * 0.8 / np.linalg.norm(step * PIXELS)
                leaders += [places[node], end, np.full(2, np.nan)]
        if leaders:
            x, y = np.array(leaders).T
            marks.insert(1, Lines(x, y, colour=palette.INK, width=1))
        x, y = np.array([place for _, place, _ in labels]).T
        text = [_label(node) for node in named]
        marks.append(Points(x, y, opacity=0, text=text, text_position="middle center"))
    title = "The graph" if is_whole else "A neighbourhood of the graph"
    axis = Axis(hidden=True, range=(-0.1, 1.1))
    return Panel(title, marks, x=axis, y=axis, height=HEIGHT, note=note)
