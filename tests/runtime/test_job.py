"""`ranks=<ProcessGroup>`, under real torchrun."""

import contextlib
import json
import shlex

import pytest
import torch

import shardviz as sv
from shardviz.report import Origin
from tests.runtime import job
from tests.runtime.machines import Loopback

GROUPS = {"world": [0, 1, 2], "subgroup": job.SUBGROUP}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the job left behind."""
    with contextlib.closing(Loopback(tmp_path_factory.mktemp("job"))) as network:
        torchrun = "torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=3"
        status = network.launch("one", f"{torchrun} {shlex.quote(job.__file__)} .").wait()
    folder = network.folder("one")
    assert status == 0, (folder / "log").read_text()
    return folder


@pytest.fixture
def seen(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


def report(folder, where, subject):
    """The report that every member of the group got."""
    first, *rest = (sv.load(folder / f"{where}-{subject}-{r}.shardviz") for r in GROUPS[where])
    assert all(other.to_json() == first.to_json() for other in rest)
    assert first.origin == Origin(True, len(GROUPS[where]), "gloo", "cpu")
    assert first.widget().rank == 0
    return first


def all_ids(where):
    return torch.cat([job.share(rank) for rank in GROUPS[where]])


@pytest.mark.parametrize("where", GROUPS)
def test_loads_count_every_members_ids(folder, where):
    size = len(GROUPS[where])
    expected = torch.bincount(all_ids(where) // (job.TABLE.rows // size), minlength=size)
    assert report(folder, where, "buckets").loads["ids"].tolist() == expected.tolist()


@pytest.mark.parametrize("where", GROUPS)
def test_splits_count_shared_nodes_once(folder, where):
    alone = sv.splits.split_nodes(all_ids(where).unique())
    assert list(report(folder, where, "splits").totals.values()) == list(map(len, alone))


@pytest.mark.parametrize("where", GROUPS)
def test_a_plan_moves_tiles_among_the_members(folder, where):
    run, size = report(folder, where, "axes"), len(GROUPS[where])
    assert run.max_error < 1e-4 and run.traffic["bytes"].sum() > 0
    assert set(run.traffic["source"]) == set(run.traffic["target"]) == set(range(size))


def test_the_job_is_left_as_it_was(seen):
    for own in seen:
        with_analyses, without = own["draws"]
        assert with_analyses == without
        assert own["kept"] and own["total"] == 3


def test_bad_input_on_one_rank_is_refused_on_all(seen):
    assert all("absent.csv" in message for own in seen for message in own["one_bad"])


def test_a_rank_outside_the_group_is_told_so(seen):
    assert "outside the group" in seen[0]["outside"]
    assert [own["outside"] for own in seen[1:]] == [None, None]
