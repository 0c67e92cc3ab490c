"""A data loader is read once, and none of its batches is kept in memory."""

import gc
import os
import tempfile
import weakref

import pytest
import torch

import shardviz as sv
from shardviz.buckets import Table, analyze

ITEM = Table("item", 100)


@pytest.fixture
def spooled(tmp_path, monkeypatch):
    """The files in which batches are kept."""
    analyze([1], ITEM)  # the ranks' own files go elsewhere
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("shardviz-batches-*"))


def test_a_batch_is_let_go_before_the_next_few_are_made(spooled):
    made, most_alive = [], 0

    def batches():
        nonlocal most_alive
        for step in range(50):
            ids = torch.full([10], step)
            made.append(weakref.ref(ids))
            most_alive = max(most_alive, sum(one() is not None for one in made))
            yield {"item": ids}

    report = analyze(batches(), ITEM)
    assert most_alive <= 3 and not any(one() for one in made)
    assert report.loads["ids"].tolist() == [250, 250, 0, 0]
    assert report.rerun(world_size=2).loads["ids"].tolist() == [500, 0]
    assert len(spooled()) == 1
    del report
    gc.collect()
    assert spooled() == []


def test_a_shuffling_loader_gives_the_same_batches_when_run_again(spooled):
    rows = [{"item": id_, "price": 0.5} for id_ in range(100)]
    report = analyze(torch.utils.data.DataLoader(rows, batch_size=5, shuffle=True), ITEM)
    assert report.loads["ids"].tolist() == [25] * 4
    assert report.rerun().batches.equals(report.batches)
    os.unlink(*spooled())
    with pytest.raises(sv.ShardvizError, match="Analyze the loader again"):
        report.rerun()


@pytest.mark.parametrize("wrap", [lambda ids: [ids], lambda ids: [{"item": ids}, ids / 2]])
def test_ids_are_found_beside_labels(spooled, wrap):
    report = analyze(map(wrap, torch.arange(40).split(5)), ITEM, loads_only=True)
    assert report.loads["ids"].tolist() == [25, 15, 0, 0] and len(spooled()) == 1


def test_a_loader_whose_ids_could_be_either_tensor_is_refused_at_its_first_batch():
    batches = iter([[torch.arange(5), torch.ones(5).long()]] * 3)
    with pytest.raises(sv.InputError, match="2 parts that could hold the ids"):
        analyze(batches, ITEM)
    assert len(list(batches)) == 2


def test_views_of_one_tensor_are_kept_as_small_as_they_are(spooled):
    ids = torch.zeros(100_000, dtype=torch.int64)
    report = analyze(iter(ids.split(1000)), ITEM, loads_only=True)
    assert spooled()[0].stat().st_size < 1.1 * ids.nbytes and report.facts.rows == 100_000


def test_a_loader_that_fails_leaves_nothing_behind(spooled):
    def batches():
        yield {"item": [1]}
        raise FileNotFoundError("part-2")

    with pytest.raises(FileNotFoundError, match="part-2"):
        analyze(batches(), ITEM)
    assert spooled() == []
