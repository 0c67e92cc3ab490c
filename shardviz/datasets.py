"""Seeded sample data. All of it is synthetic, and says so in `frame.attrs["synthetic"]`."""

import numpy as np
import pandas as pd

from shardviz import buckets
from shardviz.checks import whole

__all__ = ["click_log", "click_tables", "community_graph"]

_ITEMS = 50_000
_COUNTRIES = 200
_USER_SPACE = 10 * 2**40
_INSIDE_COMMUNITY = 0.93  # the share of edges
_EDGES_PER_NODE = 3


def click_log(rows: int = 100_000, *, seed: int = 0) -> pd.DataFrame:
    """A synthetic click log, `[user_id, item_id, country]`, skewed as real ones are.

    >>> log = sv.datasets.click_log(1000)
    >>> list(log.columns), len(log), log.attrs["synthetic"]
    (['user_id', 'item_id', 'country'], 1000, True)

    Users are hashed over a huge id space. Items are numbered by age, and old ones are the most
    popular. Countries have arbitrary codes, and a few of them bring most of the clicks.
    """
    whole("rows", rows, 1, None)
    random = _generator(seed)
    users = random.integers(0, _USER_SPACE, max(1, rows // 20))
    # Age explains popularity only roughly.
    by_popularity = np.argsort(np.arange(1, _ITEMS + 1) * random.lognormal(0, 1, _ITEMS))
    return _synthetic(
        user_id=users[_zipf(random, len(users), rows, exponent=0.7, offset=20)],
        item_id=by_popularity[_zipf(random, _ITEMS, rows, exponent=1.1, offset=30)],
        country=random.permutation(_COUNTRIES)[_zipf(random, _COUNTRIES, rows, 1.2, offset=6)],
    )


def click_tables() -> list[buckets.Table]:
    """The embedding tables for `click_log`: one virtual, two ordinary.

    >>> [(table.name, table.kind) for table in sv.datasets.click_tables()]
    [('user_id', 'virtual'), ('item_id', 'ordinary'), ('country', 'ordinary')]
    """
    return [
        buckets.Table("user_id", rows=_USER_SPACE, buckets=80, kind="virtual"),
        buckets.Table("item_id", rows=_ITEMS),
        buckets.Table("country", rows=_COUNTRIES),
    ]


def community_graph(
    nodes: int = 2000, *, communities: int = 8, seed: int = 0
) -> tuple[pd.DataFrame, pd.Series]:
    """A synthetic friendship graph with hubs: edges `[src, dst]`, and each node's community.

    >>> edges, labels = sv.datasets.community_graph(500, communities=4)
    >>> list(edges.columns), len(labels), labels.nunique()
    (['src', 'dst'], 500, 4)

    Each friendship is listed once, in random order, and every node has at least one.
    """
    whole("communities", communities, 1, None)
    whole("nodes", nodes, 2 * communities, None)
    random = _generator(seed)
    # Every community gets two members; the rest make their sizes uneven.
    rest = _zipf(random, communities, nodes - 2 * communities, exponent=1, offset=2)
    labels = random.permutation(np.concatenate([np.arange(communities).repeat(2), rest]))
    appeal = 1 + random.pareto(2, nodes)

    src = np.tile(np.arange(nodes), _EDGES_PER_NODE)
    dst = random.choice(nodes, len(src), p=appeal / appeal.sum())
    inside = random.random(len(src)) < _INSIDE_COMMUNITY
    for community in range(communities):
        members = np.flatnonzero(labels == community)
        chosen = inside & (labels[src] == community)
        weights = appeal[members] / appeal[members].sum()
        dst[chosen] = random.choice(members, chosen.sum(), p=weights)
    dst = np.where(src == dst, (dst + 1) % nodes, dst)

    _, first = np.unique(np.minimum(src, dst) * nodes + np.maximum(src, dst), return_index=True)
    order = random.permutation(first)
    classes = pd.Series(labels, name="community").rename_axis("node")
    classes.attrs["synthetic"] = True
    return _synthetic(src=src[order], dst=dst[order]), classes


def _zipf(
    random: np.random.Generator, choices: int, draws: int, exponent: float, offset: int
) -> np.ndarray:
    weights = (np.arange(choices) + float(offset)) ** -exponent
    return random.choice(choices, draws, p=weights / weights.sum())


def _generator(seed: int) -> np.random.Generator:
    whole("seed", seed, 0, None)
    return np.random.default_rng(seed)


def _synthetic(**columns: np.ndarray) -> pd.DataFrame:
    frame = pd.DataFrame(columns)
    frame.attrs["synthetic"] = True
    return frame
