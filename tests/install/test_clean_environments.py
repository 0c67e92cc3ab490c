"""Each way to install, from nothing. `make test-install` runs these."""

import sys

import pytest

from tests.install.shell import assert_demo_ran, assert_it_traces, run

pytestmark = [pytest.mark.clean_install, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_and_a_trace_run_outside_the_checkout(source, repository, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    run("sh", repository / "scripts/install_torch.sh", python, cwd=tmp_path)
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
        target = next(tmp_path.glob("*.whl"))
    else:
        target = f"git+{repository.as_uri()}"
    run(python, "-m", "pip", "install", target, cwd=tmp_path)
    assert_demo_ran(run(tmp_path / "env/bin/shardviz", "demo", cwd=tmp_path), tmp_path)
    assert_it_traces(tmp_path / "env/bin/shardviz", cwd=tmp_path)


def test_make_demo_in_a_fresh_clone(clone):
    assert_demo_ran(run("make", "demo", f"PYTHON={sys.executable}", cwd=clone), clone)
    assert run("git", "status", "--short", cwd=clone) == ""
