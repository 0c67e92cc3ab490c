"""As much of Binder as needs no container engine."""

import json
import os
import sys

import pytest

from tests.benchmarks.harness import peak_memory
from tests.install.shell import run
from tests.references import require

BINDER_MEMORY = 2 * 10**9
WHOLE_VISIT = """
import sys, tempfile
from pathlib import Path
from tests.browser.lab import jupyter_lab
from scripts.run_notebooks import run
with tempfile.TemporaryDirectory() as folder, jupyter_lab(folder):
    run(Path(sys.argv[1]))
"""


def test_repo2docker_plans_python_3_11_and_runs_our_scripts(repository):
    require("repo2docker")
    plan = run(sys.executable, "-m", "repo2docker", "--no-build", ".", cwd=repository)
    assert "environment-2epy-2d3-2e11" in plan  # its lock file for Python 3.11, name escaped
    assert "RUN ./binder/postBuild" in plan
    assert 'R2D_ENTRYPOINT="${REPO_DIR}/binder/start"' in plan


@pytest.mark.clean_install
@pytest.mark.timeout(3600)
def test_the_install_steps_then_every_notebook_on_one_cpu(clone, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    home = tmp_path / "home"
    places = {
        "PATH": f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}",
        "JUPYTER_CONFIG_DIR": home / "config",
        "JUPYTER_DATA_DIR": home / "data",
    }
    run("bash", "binder/postBuild", cwd=clone, **places)

    assert "nvidia" not in run("python", "-m", "pip", "list", cwd=clone, **places)
    workspace = json.loads(run("jupyter", "lab", "workspaces", "export", cwd=clone, **places))
    opened = workspace["data"]["layout-restorer:data"]["main"]["current"]
    assert (clone / opened.removeprefix("notebook:")).samefile(clone / "nbs/00_tour.ipynb")
    compiled = {path: path.stat().st_mtime for path in (tmp_path / "env").rglob("*.nbc")}
    assert compiled

    one_cpu = ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), "sh", "binder/start"]
    for notebook in sorted(clone.glob("nbs/*.ipynb")):
        with peak_memory() as peak:
            run(*one_cpu, "python", "-c", WHOLE_VISIT, notebook, cwd=clone, **places)
        print(f"{notebook.name}: {peak.bytes / 1e9:.2f} GB, with the server")
        assert peak.bytes < BINDER_MEMORY, notebook.name
    assert {path: path.stat().st_mtime for path in (tmp_path / "env").rglob("*.nbc")} == compiled
