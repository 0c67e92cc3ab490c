import networkx as nx
import pytest

import shardviz as sv


def test_a_seed_fixes_the_data():
    log, graph = sv.datasets.click_log, sv.datasets.community_graph
    assert log(500, seed=3).equals(log(500, seed=3))
    assert not log(500, seed=3).equals(log(500, seed=4))
    assert graph(200, seed=3)[0].equals(graph(200, seed=3)[0])
    assert not graph(200, seed=3)[0].equals(graph(200, seed=4)[0])


def test_clicks_fit_their_tables_and_crowd_the_old_items():
    log = sv.datasets.click_log(20_000)
    rows = {table.name: table.rows for table in sv.datasets.click_tables()}
    assert all(log[name].between(0, rows[name] - 1).all() for name in log.columns)
    assert (log.item_id < rows["item_id"] / 4).mean() > 0.7


@pytest.mark.parametrize(("nodes", "communities"), [(2, 1), (16, 8), (2000, 8)])
def test_the_graph_is_simple_and_has_every_node(nodes, communities):
    edges, labels = sv.datasets.community_graph(nodes, communities=communities)
    graph = nx.from_pandas_edgelist(edges, "src", "dst")
    assert (len(graph), graph.number_of_edges()) == (nodes, len(edges))
    assert nx.number_of_selfloops(graph) == 0
    assert labels.nunique() == communities
    assert edges.attrs["synthetic"]


def test_the_communities_are_real():
    edges, labels = sv.datasets.community_graph()
    graph = nx.from_pandas_edgelist(edges, "src", "dst")
    assert (
        nx.community.modularity(graph, [set(part.index) for _, part in labels.groupby(labels)])
        > 0.6
    )


def test_bad_sizes_are_refused():
    with pytest.raises(sv.InputError, match=r"rows .* at least 1, not 0\.5"):
        sv.datasets.click_log(0.5)
    with pytest.raises(sv.InputError, match=r"nodes .* at least 16, not 10"):
        sv.datasets.community_graph(10)
