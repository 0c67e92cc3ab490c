"""The wheel, beside the dependencies that are already installed."""

import os
import sys
import zipfile

import pytest

from tests.install.shell import assert_demo_ran, assert_it_traces, run


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=repository)
    return next(folder.glob("*.whl"))


def test_it_holds_the_whole_package_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == set(run("git", "ls-files", "shardviz", cwd=repository).splitlines())
    assert "shardviz/py.typed" in shipped


@pytest.mark.slow
def test_the_demo_and_a_trace_run_from_a_read_only_install_with_a_read_only_home(wheel, tmp_path):
    locked, work = tmp_path / "locked", tmp_path / "work"
    work.mkdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(locked)
    before = set(locked.rglob("*"))
    # Root ignores permissions until it gives up its capabilities.
    user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    python = [*user, sys.executable]
    places = {"PYTHONPATH": locked, "HOME": locked, "XDG_CACHE_HOME": locked}
    run("chmod", "-R", "a-w", locked, cwd=work)
    try:
        where = run(*python, "-c", "import shardviz; print(shardviz.__file__)", cwd=work, **places)
        assert where.startswith(str(locked))
        assert_demo_ran(run(*python, "-m", "shardviz", "demo", cwd=work, **places), work)
        assert_it_traces(*python, "-m", "shardviz", cwd=work, **places)
    finally:
        run("chmod", "-R", "u+w", locked, cwd=work)
    assert set(locked.rglob("*")) == before
