"""`analyze`, against the rules worked out in one process."""

from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardviz as sv
from shardviz.splits import analyze
from tests.splits import reference
from tests.splits.helpers import FRACTIONS, INT64, codes, identity, membership, message, sweep

NODES = st.integers(0, 40) | INT64
EDGES = st.lists(st.tuples(NODES, NODES), min_size=1, max_size=80)
WORLDS, DEALS = st.sampled_from([1, 3, 4, 9]), st.sampled_from(["slices", "src", "dst"])


def held_nodes(edges, world, deal):
    held = defaultdict(set)
    for rank in range(world):
        for row in range(len(edges) * rank // world, len(edges) * (rank + 1) // world):
            holder = rank if deal == "slices" else edges[row][deal == "dst"] % world
            held[holder].update(edges[row])
    return held


@sweep(14)
@given(EDGES, WORLDS, DEALS, FRACTIONS, st.sampled_from(["gigl", "stable"]))
def test_membership_is_the_same_for_any_world_partition_and_order(
    edges, world, deal, fractions, method
):
    report = analyze(
        edges, world_size=world, deal=deal, val=fractions[0], test=fractions[1], method=method
    )
    nodes = torch.tensor(edges).unique()
    wanted = reference.by_node(reference.gigl(nodes, *fractions))
    if method == "stable":
        wanted = {node: reference.stable_split(node, *fractions) for node in wanted}
    assert membership(report) == wanted
    assert Counter(report.totals) == Counter(wanted.values())
    assert report.conflicts.empty and report.origin.measured == (world == 4)
    report.figure()


@sweep(14)
@given(EDGES, WORLDS, DEALS, FRACTIONS)
def test_the_sorted_rules_conflicts_are_all_found(edges, world, deal, fractions):
    report = analyze(
        edges, world_size=world, deal=deal, val=fractions[0], test=fractions[1], method="sorted"
    )
    said = defaultdict(list)
    for rank, nodes in sorted(held_nodes(edges, world, deal).items()):
        for node, split in reference.sorted_splits(nodes, *fractions).items():
            said[node].append((rank, split))
    splits = {node: {split for _, split in claims} for node, claims in said.items()}
    rows = report.conflicts.itertuples()
    found = {row.node: list(zip(row.ranks, row.splits, strict=True)) for row in rows}
    assert found == {node: said[node] for node in said if len(splits[node]) > 1}
    assert Counter(report.totals) == Counter(one for both in splits.values() for one in both)
    assert report.shared_count == sum(len(claims) > 1 for claims in said.values())
    counts = report.counts.set_index("rank")[list(reference.SPLITS)].stack()
    assert Counter(counts.to_dict()) == Counter(one for claims in said.values() for one in claims)
    report.figure()


def test_a_conflict_is_named_with_its_fix():
    shares = sv.PerRank([[0, 1, 2, 3], [3, 4, 5, 6], [], []])
    report = analyze(nodes=shares, method="sorted", val=0.25, test=0.25, hash=identity)
    assert report.headline == "Leak: 1 of 7 nodes is in different splits on different ranks"
    assert "node 3 is test on rank 0 but train on rank 1" in message(report, "conflict")
    assert report.totals == {"train": 4, "val": 2, "test": 2}
    assert report.locate([3, 4])["split"].tolist() == ["conflict", "train"]


def test_a_hash_that_differs_by_rank_is_caught():
    report = analyze(
        nodes=sv.PerRank([range(100)] * 4),
        hash=lambda ids: (ids + 10 * torch.distributed.get_rank()) % 100,
    )
    assert report.conflict_count == 50 and "Your hash" in message(report, "conflict")


def test_int32_ids_split_otherwise_with_a_finding():
    ids = torch.arange(20_000)
    narrow, wide = (reference.by_node(reference.gigl(one)) for one in (ids.int(), ids))
    moved = sum(narrow[node] != wide[node] for node in wide)
    report = analyze(nodes=ids.int())
    assert membership(report) == narrow == membership(analyze(nodes=ids, dtype=torch.int32))
    assert f"{moved:,} of them (34%)" in message(report, "int32-ids")
    assert len(report.compare(report.rerun(dtype="int64")).changes) == moved
    assert codes(report.rerun(method="stable")) == []


def test_ranks_that_disagree_on_dtype_are_an_error():
    ids = torch.arange(9)
    with pytest.raises(sv.InputError, match="int64 on ranks 0-2; int32 on rank 3"):
        analyze(nodes=sv.PerRank([ids, ids, ids, ids.int()]))


def test_the_identity_hash_on_high_ids_gives_only_train():
    report = analyze(nodes=range(1000, 2000), hash=identity)
    assert report.fractions == {"train": 1, "val": 0, "test": 0}
    assert "100/0/0% into train/val/test, not 80/10/10%" in message(report, "fractions-off")


def test_a_negative_hash_gets_the_float_rule_and_a_finding():
    ids = torch.arange(-50, 100)
    report = analyze(nodes=ids, hash=identity)
    wanted = reference.by_node([ids[mask] for mask in reference.gigl_masks(ids, 0.1, 0.1)])
    assert membership(report) == wanted and "-50" in message(report, "negative-hash")


def test_an_anchor_with_256_edges_and_a_huge_id_is_kept():
    edges = torch.stack([torch.full((256,), 2**40), torch.arange(256)])
    assert list(membership(analyze(edges, anchor="src"))) == [2**40]


def test_no_nodes_at_all():
    report = analyze(torch.empty(2, 0, dtype=torch.int64))
    assert report.headline == "There are no nodes to split" and report.membership().empty
    assert codes(report) == ["no-nodes"] and "no nodes" in report._repr_html_()


def test_a_partition_places_each_edge_with_its_destination():
    edges, partition = [(0, 1), (0, 2), (3, 2)], {0: 0, 1: 3, 2: 1, 3: 0}
    found = analyze(edges, partition=partition).locate([0, 1, 2, 3])
    assert found["ranks"].tolist() == [[1, 3], [3], [1], [1]]
    found = analyze(edges, partition=[0, 3, 1, 2], deal="src").locate([0, 1, 2, 3])
    assert found["ranks"].tolist() == [[0], [0], [0, 2], [2]]


def test_uneven_batches_and_an_idle_seed_are_findings():
    shares = sv.PerRank([range(40), range(40), range(40), range(41)])
    report = analyze(nodes=shares, val=0, test=0, batch_size=10, seed=3)
    assert "train: 5 batches on rank 3, 4 on rank 0" in message(report, "uneven-batches")
    assert codes(report.rerun(batch_size=11)) == ["seed-ignored"]
    assert codes(analyze(nodes=range(400), method="sorted")) == ["sorted-method"]


def test_more_nodes_than_an_owner_takes_in_one_round():
    ids = torch.arange(1_200_000) * 977
    report = analyze(nodes=sv.PerRank([ids, ids, ids[1:], ids[:-1]]))
    assert list(report.totals.values()) == list(map(len, reference.gigl(ids)))
    assert report.shared_count == len(ids) and len(report.members) < 25_000


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"edges": None}, "nothing to split"),
        ({"edges": torch.zeros(5, 2).long()}, "transpose"),
        ({"val": 0.7, "test": 0.7}, "sum to 1.4"),
        ({"anchor": "source"}, "Unknown anchor"),
        ({"nodes": [1], "anchor": "src"}, "already lists them"),
        ({"supervision": ("a", "b", "c")}, "Unknown supervision edge type"),
        ({"deal": "random"}, "Unknown deal"),
        ({"partition": "dst"}, "Write deal='dst'"),
        ({"partition": [0, 9]}, "names the rank 9"),
        ({"partition": [0]}, "gives no rank to node 1"),
        ({"column": "user"}, "only edges were given"),
        ({"edges": None, "nodes": [1], "src": "a", "dst": "b"}, "only nodes were given"),
        ({"world_size": 0}, "from 1 to 65,536"),
        ({"batch_size": 2**70}, "batch_size must be"),
        ({"dtype": "float32"}, "Unknown dtype"),
        ({"edges": [(0, 2**40)], "dtype": "int32"}, "does not fit"),
        ({"edges": sv.PerRank([[(0, 1)]] * 4), "world_size": 8}, "already divided"),
        ({"labels": torch.zeros(3, 3)}, "one value"),
    ],
)
def test_bad_input_is_refused(options, complaint):
    with pytest.raises(sv.InputError, match=complaint):
        analyze(**{"edges": [(0, 1)], **options})


def test_the_anchors_of_int32_edges_are_hashed_as_int64():
    edges = torch.arange(2000).view(2, -1)
    wanted = reference.by_node(reference.gigl(edges.flatten()))
    parts = sv.splits.split_edges(edges.int())
    assert reference.by_node(parts) == wanted and parts[0].dtype == torch.int32
    assert membership(analyze(edges.int())) == wanted
    assert codes(analyze(edges, dtype="int32")) == ["dtype-ignored"]


@pytest.mark.parametrize("deal", ["slices", "dst"])
def test_anchors_that_gigl_would_drop(deal):
    sources = torch.tensor([5, 6, 7, 2**40]).repeat_interleave(torch.tensor([256, 255, 257, 512]))
    edges = torch.stack([sources, torch.arange(len(sources))])
    report = analyze(edges, anchor="src", deal=deal)
    assert f"5 and {2**40}" in message(report, "gigl-drops-anchor") and report.node_count == 4
    assert report.frames["occurrences"]["count"].tolist() == [256, 255, 257, 512]
    assert "gigl-drops-anchor" not in codes(report.rerun(method="stable"))


def test_batches_count_the_nodes_that_a_rank_owns_and_not_its_halo():
    edges = torch.cartesian_prod(torch.arange(100), torch.arange(100)).T
    owner = (torch.arange(100) >= 90).long()
    report = analyze(edges, partition=owner, val=0, test=0, world_size=2, batch_size=16)
    assert "train: 6 batches on rank 0, 1 on rank 1" in message(report, "uneven-batches")


def test_a_class_total_counts_a_leaked_node_once():
    report = sv.splits.audit({"train": [0, 1], "test": [1, 2]}, labels=[7, 7, 7])
    assert report.frames["class_totals"]["nodes"].tolist() == [3]
    assert report._make_view().blocks({"rank": 0})[-1].marks[-1].text == ["3"]


@pytest.mark.parametrize("method", ["sorted", "gigl"])
def test_a_world_whose_ranks_are_split_together(method):
    edges = torch.randint(900, (2, 6000), generator=torch.Generator().manual_seed(0))
    report = analyze(edges, method=method, deal="dst", world_size=300)
    shared = reference.by_node(reference.gigl(edges.unique()))
    for rank in (0, 150, 299):
        nodes = edges[:, edges[1] % 300 == rank].unique().tolist()
        wanted = reference.sorted_splits(nodes) if method == "sorted" else shared
        rows = report.members[report.members["rank"] == rank]
        assert rows[["node", "split"]].to_numpy().tolist() == [[one, wanted[one]] for one in nodes]
