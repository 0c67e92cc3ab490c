"""What people already have gives the same answer as a tensor."""

import networkx as nx
import pandas as pd
import pytest
import torch

import shardviz as sv
from shardviz.splits import analyze
from tests.references import require
from tests.splits import reference
from tests.splits.helpers import codes, membership, message

FRAME, LABELS = sv.datasets.community_graph(300)
EDGES = torch.tensor(FRAME.to_numpy().T)
WANTED = reference.by_node(reference.gigl(torch.arange(300)))
BUYS, KNOWS = ("user", "buys", "item"), ("user", "knows", "user")


def class_counts(report):
    rows = report.classes[report.classes["nodes"] > 0]
    return rows.set_index(["label", "split"])["nodes"].to_dict()


def wanted_classes(labels):
    return pd.DataFrame({"label": labels, "split": WANTED}).value_counts().to_dict()


@pytest.mark.parametrize(
    "edges",
    [FRAME, EDGES.numpy(), EDGES.tolist(), {"from": FRAME["src"], "to": FRAME["dst"]}],
    ids=["frame", "array", "lists", "columns"],
)
def test_edges_in_memory(edges):
    assert membership(analyze(edges)) == WANTED


@pytest.mark.parametrize("world_size", [4, 7])
def test_files_are_distributed_by_row_number_like_tensors(tmp_path, world_size):
    (tmp_path / "parts").mkdir()
    FRAME.to_csv(tmp_path / "edges.csv.gz", index=False)
    FRAME[:100].to_parquet(tmp_path / "parts/0.parquet", row_group_size=30)
    FRAME[100:].to_parquet(tmp_path / "parts/1.parquet", row_group_size=300)
    (tmp_path / "snap.txt").write_text(
        "# a graph\n" + FRAME.to_csv(sep=" ", index=False, header=False)
    )
    wanted = analyze(EDGES, world_size=world_size, method="sorted")
    for name in ("edges.csv.gz", "parts", "snap.txt"):
        assert wanted.rerun(edges=tmp_path / name).counts.equals(wanted.counts), name


def test_each_rank_opens_its_own_file(tmp_path):
    for rank in range(4):
        FRAME[FRAME["dst"] % 4 == rank].to_csv(tmp_path / f"{rank}.csv", index=False)
    report = analyze(sv.PerRank(sorted(tmp_path.iterdir())))
    assert report.counts.equals(analyze(EDGES, deal="dst").counts)


def test_a_files_missing_ids_are_counted_and_its_great_ids_survive(tmp_path):
    path = tmp_path / "edges.csv"
    path.write_text(f"src,dst\n1,{2**53 + 1}\n,7\n{2**64 - 1},1\n8,\n")
    report = analyze(path)
    assert list(membership(report)) == [1, 2**53 + 1, 2**64 - 1]
    assert "2 missing ids" in message(report, "missing-ids")


def test_ids_with_nulls_or_lost_digits_are_refused(tmp_path):
    with pytest.raises(sv.InputError, match="1 missing"):
        analyze(pd.DataFrame({"src": [1, None], "dst": [2, 3]}))
    (tmp_path / "excel.csv").write_text("src,dst\n1,2\n1.23E+15,3\n")
    with pytest.raises(sv.InputError, match=r"line 3.*lost digits"):
        analyze(tmp_path / "excel.csv")


def test_columns_are_named_or_else_the_guess_is_stated():
    frame = pd.DataFrame({"user": [1, 2], "item": [3, 4], "shop_id": [5, 6]})
    assert "'user' and 'item'" in message(analyze(frame), "columns-guessed")
    assert list(membership(analyze(frame, src="Item", dst="shop_id"))) == [3, 4, 5, 6]
    assert list(membership(analyze(nodes=frame, column="item"))) == [3, 4]
    assert "column 'id'" in message(analyze(nodes=frame.assign(id=[0, 1])), "columns-guessed")
    with pytest.raises(sv.InputError, match="Did you mean 'user'"):
        analyze(frame, src="usr", dst="item")


@pytest.mark.parametrize("names", [["head", "relation", "tail"], ["user_id", "shelf", "item_id"]])
def test_columns_named_as_ends_or_ids_come_before_others(names):
    assert list(membership(analyze(pd.DataFrame([[1, 2, 3]], columns=names)))) == [1, 3]


def test_columns_named_for_two_types_get_a_remark_until_they_are_typed():
    frame = pd.DataFrame({"userId": [1, 2], "movieId": [2, 3]})
    assert "one type of node" in message(analyze(frame), "columns-guessed")
    assert "columns-guessed" not in codes(analyze({BUYS: frame}))
    assert "columns-guessed" not in codes(analyze(frame.set_axis(["user_a", "user_b"], axis=1)))


def test_a_list_of_globs_folders_or_mistyped_files_is_not_taken_for_ids(tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n2\n")
    for path in (tmp_path / "*.csv", tmp_path / "*", tmp_path):
        assert list(membership(analyze(nodes=[str(path)]))) == [1, 2]
    with pytest.raises(sv.InputError, match="No file matches"):
        analyze(nodes=[str(tmp_path / "a.csv"), str(tmp_path / "b.csv")])


def test_an_adjacency_list_column():
    frame = pd.DataFrame({"src": [1, 2, 3], "dst": [[4, 5], [], [5]]})
    assert list(membership(analyze(frame))) == [1, 3, 4, 5]


def test_string_ids():
    names = "用户" + FRAME.astype(str)
    report = analyze(names, method="stable", seed=5, deal="dst")
    nodes = [f"用户{node}" for node in range(300)]
    assert membership(report) == {node: reference.stable_split(node, seed=5) for node in nodes}
    conflicts = analyze(names, method="sorted").conflicts["node"]
    assert len(conflicts) and set(conflicts) < set(nodes)


def test_labels_in_every_form(tmp_path):
    words = "class " + LABELS.astype(str)
    words.to_csv(tmp_path / "labels.csv")
    for labels in (LABELS[::-1], LABELS.to_dict(), torch.tensor(LABELS.to_numpy())[:, None]):
        assert class_counts(analyze(EDGES, labels=labels)) == wanted_classes(LABELS)
    assert class_counts(analyze(EDGES, labels=tmp_path / "labels.csv")) == wanted_classes(words)


def test_boolean_labels_in_a_table(tmp_path):
    frame = pd.DataFrame({"node": LABELS.index, "fraud": LABELS.to_numpy() > 5})
    frame.to_parquet(tmp_path / "labels.parquet")
    wanted = wanted_classes(frame["fraud"].astype(str).str.lower())
    for labels in (frame, tmp_path / "labels.parquet"):
        assert class_counts(analyze(EDGES, labels=labels)) == wanted


def test_a_class_missing_from_a_split_and_unlabelled_nodes_are_findings():
    labels = {
        node: "rare" if split == "train" and node < 9 else "usual" for node, split in WANTED.items()
    }
    del labels[299]
    report = analyze(EDGES, labels=labels)
    assert codes(report) == ["class-missing", "class-missing", "unlabelled"]
    assert "No node in val has the class 'rare'" in report.findings[0].message


def test_networkx():
    graph = nx.from_pandas_edgelist(FRAME, "src", "dst")
    nx.set_node_attributes(graph, LABELS.to_dict(), "club")
    graph.add_node(1000)
    report = analyze(graph, labels="club")
    assert membership(report) == WANTED and class_counts(report) == wanted_classes(LABELS)
    assert codes(report)[-1] == "in-no-split" and analyze(nodes=graph).node_count == 301


def test_pyg_data():
    data = require("torch_geometric.data").Data(edge_index=EDGES, num_nodes=302)
    data.y = torch.tensor([*LABELS, 0, 0])
    report = analyze(data)
    assert membership(report) == WANTED and class_counts(report) == wanted_classes(LABELS)
    assert len(report.masks()["train"]) == 302


def test_pyg_hetero_data_with_supervision():
    data = require("torch_geometric.data").HeteroData()
    data["user"].num_nodes, data["item"].num_nodes = 400, 300
    data[BUYS].edge_index, data[KNOWS].edge_index = EDGES, torch.tensor([[398], [399]])
    data["shop"].y, data["shop"].num_nodes = torch.zeros(3).long(), 3
    report = analyze(data, supervision=[BUYS])
    for name, ids in zip(("user", "item"), EDGES, strict=True):
        found = [mask.nonzero()[:, 0] for mask in report.masks(type=name).values()]
        assert reference.by_node(found) == reference.by_node(reference.gigl(ids.unique()))
    with pytest.raises(sv.InputError, match="Choose one with type="):
        report.locate([1])


def test_types_whose_ids_differ_in_kind():
    report = analyze({BUYS: [["ann", "bo"], [2**53 + 1, 5]]}, val=0, test=0)
    assert report.locate([2**53 + 1], type="item")["ranks"].tolist() == [[1]]
    assert set(report.membership()["node"]) == {"ann", "bo", "5", str(2**53 + 1)}
