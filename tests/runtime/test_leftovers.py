"""What one call leaves behind on a rank must not spoil the next."""

import importlib
import os
import signal
import threading

import pandas as pd
import pytest
import torch
import torch.distributed as dist

import shardviz as sv
from shardviz.runtime import team_for
from tests.runtime.helpers import fail, hang, rank_sum, sum_after


def test_a_scripts_own_rank_variables_do_not_shape_the_next_group(cluster, patient):
    def as_one_process():
        os.environ.update(RANK="0", WORLD_SIZE="1")
        sum_after(fail, 2)

    with pytest.raises(sv.RankError, match="Rank 2 raised"):
        cluster.run(as_one_process)
    found = cluster.run(lambda: (os.environ["RANK"], rank_sum()))
    assert found == [(rank, 6) for rank in "0123"]


def test_a_default_group_of_another_size_is_replaced(cluster):
    def alone():
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    cluster.run(alone)
    assert cluster.run(rank_sum) == [6] * 4


def test_asking_for_stacks_does_not_run_a_scripts_preemption_handler(cluster, patient):
    def train():
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: os._exit(1))

    cluster.run(train)
    cluster.timeout = 0.5
    with pytest.raises(sv.RankError, match=r"Ranks 0-3:\n.* in hang"):
        cluster.run(hang)


def test_a_scripts_own_interrupt_handler_does_not_cost_later_variables(cluster, patient):
    cluster.run(lambda: signal.signal(signal.SIGINT, signal.SIG_IGN) and None)
    pids, cluster.timeout = cluster.run(os.getpid), 0.5
    with pytest.raises(sv.RankError, match="did not end"):
        cluster.run(hang)
    cluster.timeout = 120
    assert cluster.run(os.getpid) == pids


def test_an_edited_module_is_imported_anew_or_told_of(cluster, tmp_path, monkeypatch, capsys):
    def width(group=None):
        return importlib.import_module("edited_model").WIDTH

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_model.py").write_text("WIDTH = 8")
    assert team_for(2).run(width, None) == [8] * 2 and cluster.run(width) == [8] * 4
    assert not capsys.readouterr().err
    (tmp_path / "edited_model.py").write_text("WIDTH = 16")
    assert team_for(2).run(width, None) == [16] * 2 and not capsys.readouterr().err
    assert cluster.run(width) == cluster.run(width) == [8] * 4
    assert capsys.readouterr().err.count("imported it: edited_model.py. They keep the old") == 1
    cluster.restart()
    assert cluster.run(width) == [16] * 4 and not capsys.readouterr().err


def test_analyses_do_not_depend_on_torchs_default_device(cluster):
    """Jobs set it to "cuda"; any use of "meta" fails here too."""
    log, tables = sv.datasets.click_log(2000), sv.datasets.click_tables()
    edges, _ = sv.datasets.community_graph()

    def frames():
        ranks = dist.group.WORLD
        buckets = sv.buckets.analyze(log, tables, ranks=ranks)
        audit = sv.splits.audit({"train": edges[:900], "test": edges[800:]}, ranks=ranks)
        return buckets.loads, sv.splits.analyze(edges, ranks=ranks).counts, audit.summary

    def on_meta():
        with torch.device("meta"):
            return frames()

    for ours, plain in zip(cluster.run(on_meta)[0], cluster.run(frames)[0], strict=True):
        pd.testing.assert_frame_equal(ours, plain)
    cluster.restart()  # other tests look at what the ranks have loaded


def test_a_result_that_cannot_travel_is_called_that(cluster):
    with pytest.raises(sv.RankError, match="The result cannot be sent to the notebook"):
        cluster.run(threading.Lock)


def test_a_removed_working_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(sv.InputError, match="working folder has been removed"):
        sv.Cluster(1)
