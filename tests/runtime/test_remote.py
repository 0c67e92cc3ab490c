"""`Cluster.listen`, with real torchrun agents."""

import contextlib
import os
import pickle
import shlex
import signal
import socket
import stat
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import shardviz as sv
from shardviz.runtime.driver import remote
from shardviz.runtime.transport import handshake
from tests.runtime.helpers import descendants, die, eventually, fail, rank_sum, running, sum_after
from tests.runtime.machines import machines

pytestmark = pytest.mark.slow

TOKEN = "a token for these tests only"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SHARDVIZ_TOKEN", raising=False)
    return tmp_path


@pytest.fixture
def listening(monkeypatch):
    monkeypatch.setenv("SHARDVIZ_TOKEN", TOKEN)
    with sv.Cluster.listen(4) as cluster:
        yield cluster


def address_of(cluster):
    return cluster._coordinator.pool.listener.address


def join(cluster, **env):
    """One of torchrun's processes, alone."""
    place = {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "1"}
    words = [sys.executable, *shlex.split(cluster.command)[3:]]
    return subprocess.run(words, env={**os.environ, **place, **env}, capture_output=True, text=True)


def announce(cluster, host, count, **changes):
    """A machine's supervisors, which call in and do nothing more."""
    hello = {"role": "supervisor", "versions": remote.versions(), "host": host, "agent": host}
    hello |= {"local_size": count, "first_rank": 0, "world_size": count, **changes}
    channels = [
        handshake.connect(address_of(cluster), TOKEN, {**hello, "local_rank": rank})
        for rank in range(count)
    ]
    for channel in channels:
        channel.receive()
    return channels


def test_the_life_of_a_cluster_on_several_machines(home, monkeypatch, capsys):
    monkeypatch.setattr(remote, "LINK_TIMEOUT", 3)
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(machines(home)))
        cluster = network.on_notebooks_machine(
            lambda: sv.Cluster.listen(3, host=network.address, per_machine=1, timeout=200)
        )
        stack.enter_context(cluster)
        token = next(home.glob(".shardviz-*")).read_text()

        first = network.launch("first", cluster.command.replace("node=1", "node=2"))
        eventually(lambda: cluster.status().headline.startswith("2 of 3 ranks have joined"), 200)
        with pytest.raises(sv.RankError, match=r"2 of 3 ranks are.*missing: rank 2") as absent:
            cluster.wait(timeout=0.1)
        second = network.launch("second", cluster.command)
        assert cluster.wait().run(rank_sum) == [3, 3, 3]
        printed = capsys.readouterr().out
        assert "has joined as ranks 0-1." in printed and "has joined as rank 2." in printed
        assert cluster.run(lambda: os.environ["LOCAL_RANK"]) == ["0", "1", "0"]

        commands = [psutil.Process(pid).cmdline() for pid in descendants()]
        assert token not in f"{printed} {absent.value} {commands} {cluster._repr_html_()}"

        # Each machine has its own file of this name, and the notebook has none.
        (network.folder("first") / "ids.csv").write_text("id\n1\n2\n")
        (network.folder("second") / "ids.csv").write_text("id\n2\n3\n4\n")
        report = sv.splits.analyze(nodes=sv.PerRank(["ids.csv"] * 3), ranks=cluster)
        assert sum(report.totals.values()) == 4
        table = sv.buckets.Table("id", rows=6)
        report = sv.buckets.analyze(sv.PerRank(["ids.csv"] * 3), table, ranks=cluster)
        assert report.loads["ids"].tolist() == [2, 4, 1]

        for fault in (fail, die):
            with pytest.raises(sv.RankError, match=r"Rank 2 (raised|was killed)"):
                cluster.run(sum_after, fault, 2)
            assert cluster.run(rank_sum) == [3, 3, 3]

        stranded = descendants(second.pid)
        cut = threading.Thread(
            target=lambda: [eventually((home / "began").exists), network.cut_off("second")]
        )
        cut.start()
        with pytest.raises(sv.RankError, match="Lost contact with rank 2") as lost:
            cluster.run(sum_after, lambda: [(home / "began").touch(), threading.Event().wait()], 2)
        cut.join()
        assert lost.value.rank == 2
        with pytest.raises(sv.RankError, match=r"missing: rank 2\. Start them with `torchrun"):
            cluster.run(rank_sum)
        assert second.wait(120) != 0 and not running(stranded)

        third = network.launch("third", cluster.command)
        assert cluster.wait().run(rank_sum) == [3, 3, 3]
        assert "state is gone" in capsys.readouterr().err
        cluster.close()
        assert (first.wait(120), third.wait(120)) == (0, 0)
    assert not list(home.glob(".shardviz-*"))


def test_the_commands_are_printed_and_the_token_file_is_private(home, capsys):
    with sv.Cluster.listen(16, device="cuda") as cluster:
        printed = capsys.readouterr().out
        assert f"\n    {cluster.command}\n" in printed and "--nproc-per-node=8 " in cluster.command
        slurm = "srun --nodes=2 --ntasks-per-node=1 --cpus-per-task=32 --gpus-per-node=8"
        assert f"{slurm} {cluster.command}" in printed
        file = Path(cluster.command.split()[-1]).expanduser()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 and file.read_text() not in printed
    assert not file.exists()


def test_a_port_in_use_and_a_short_token_are_refused(listening, home, monkeypatch):
    monkeypatch.delenv("SHARDVIZ_TOKEN")
    with pytest.raises(sv.InputError, match=r"Cannot listen on host='127.0.0.1'"):
        sv.Cluster.listen(2, port=address_of(listening)[1])
    assert not list(home.glob(".shardviz-*"))
    monkeypatch.setenv("SHARDVIZ_TOKEN", "abc")
    with pytest.raises(sv.InputError, match="SHARDVIZ_TOKEN has 3 characters"):
        sv.Cluster.listen(2)


def test_another_torch_is_refused_by_name_on_both_sides(listening, tmp_path):
    (tmp_path / "torch-1.13.1.dist-info").mkdir()
    (tmp_path / "torch-1.13.1.dist-info/METADATA").write_text("Name: torch\nVersion: 1.13.1+cu117")
    done = join(listening, PYTHONPATH=str(tmp_path))
    message = f"{socket.gethostname()} was refused: it has torch 1.13.1 (the notebook has 2."
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    with pytest.raises(sv.InputError) as refusal:
        listening.wait()
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", ["Python", "shardviz"])
def test_other_versions_are_refused_by_name(listening, name):
    announce(listening, "old", 1, versions={**remote.versions(), name: "0.0"})[0].close()
    with pytest.raises(sv.InputError, match=rf"old was refused: it has {name} 0\.0 \("):
        listening.wait()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"SHARDVIZ_TOKEN": "another token altogether"}, "as it does when the tokens differ"),
        ({"SHARDVIZ_TOKEN": ""}, "SHARDVIZ_TOKEN is not set"),
        ({"LOCAL_WORLD_SIZE": "8"}, "it started 8 ranks for a cluster of 4"),
    ],
)
def test_a_machine_that_cannot_join_says_why(listening, env, message):
    done = join(listening, **env)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_the_stop_button_ends_a_wait_and_the_cluster_listens_on(listening):
    def press_once_waiting():
        eventually(lambda: signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_once_waiting).start()
    with pytest.raises(KeyboardInterrupt):
        listening.wait()
    with pytest.raises(sv.RankError, match="missing: ranks 0-3"):
        listening.wait(timeout=0.01)


def test_a_machine_without_a_gpu_is_named():
    with ThreadPoolExecutor() as pool, sv.Cluster.listen(1, device="cuda") as cluster:
        pool.submit(join, cluster, CUDA_VISIBLE_DEVICES="")
        with pytest.raises(sv.InputError, match=f"finds no GPU on {socket.gethostname()}"):
            cluster.wait()


def test_torchruns_own_numbering_is_kept_and_a_spare_machine_waits(listening):
    def hosts():
        return listening.status().ranks["host"].tolist()

    late = announce(listening, "late", 2, first_rank=2, world_size=4)
    spare = announce(listening, "spare", 3)
    eventually(lambda: hosts() == ["", "", "late", "late"])
    with pytest.raises(sv.RankError, match=r"missing: ranks 0-1\..*spare offers 3 ranks"):
        listening.wait(timeout=0.1)
    for channel in late:
        channel.close()
    with pytest.raises(sv.RankError, match=r"missing: rank 3\."):
        listening.wait(timeout=0.5)
    assert hosts() == ["spare", "spare", "spare", ""]
    for channel in spare:
        channel.close()


class Marker:
    """Leaves a folder behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def framed(value):
    body = pickle.dumps(value)
    return struct.pack("!QQ", len(body), 0) + body


@pytest.mark.parametrize("proof", [b"", bytes(64)])
def test_nothing_is_unpickled_from_a_caller_without_the_token(listening, home, proof):
    with socket.create_connection(address_of(listening)) as caller:
        caller.sendall(proof + framed(Marker(home / "unpickled")))
        eventually(lambda: listening._coordinator.pool.listener.turned_away)
    assert not (home / "unpickled").exists()
    with pytest.raises(sv.RankError, match="turned away for want of the token: 1"):
        listening.wait(timeout=0.01)


def test_nothing_is_unpickled_from_a_notebook_without_the_token(home):
    def answer():
        with server.accept()[0] as rank:
            rank.sendall(b"shardviz" + bytes(32))
            own_proof = rank.recv(64, socket.MSG_WAITALL)[32:]
            rank.sendall(own_proof + framed(Marker(home / "unpickled")))

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer).start()
        with pytest.raises(handshake.WrongToken, match="does not hold the token"):
            handshake.connect(server.getsockname(), TOKEN, {}).receive()
    assert not (home / "unpickled").exists()


def test_silent_callers_hold_up_no_ranks(cluster, monkeypatch):
    monkeypatch.setattr(handshake, "PATIENCE", 3600)
    monkeypatch.setattr(handshake, "MAX_STRANGERS", 4)
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.create_connection(address_of(cluster)))
        cluster.restart()
        assert cluster.run(rank_sum) == [6] * 4
        eventually(lambda: cluster._coordinator.pool.listener.turned_away >= 12)
