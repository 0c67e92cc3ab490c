"""`shardviz doctor`, on this installation and on ones that are really broken."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import shardviz as sv
from shardviz.cli.doctor import checks


def test_a_sound_installation(shardviz):
    printed = shardviz("doctor --save checkup --html checkup.html").stdout
    table = sv.load("checkup").summary.set_index("check")
    assert table.loc["torch", "found"] == torch.__version__
    wanted = ["all-reduce (cpu)", "widget", "lab extension anywidget"]
    assert table.loc[wanted, "status"].tolist() == ["ok"] * 3
    assert "right on 2 of 2 ranks" in printed
    assert "right on 2 of 2 ranks" in Path("checkup.html").read_text("utf-8")


def test_ranks_that_cannot_start(shardviz):
    printed = shardviz("doctor --ranks 60000", status=1).stdout
    assert "error [all-reduce-failed]" in printed and "Start fewer ranks" in printed
    assert "Measured" not in printed


def test_a_package_that_cannot_be_imported(folder):
    (folder / "pandas.py").write_text("raise ImportError('built for another numpy')")
    (folder / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    line, environment = [sys.executable, "-m", "shardviz", "doctor"], {"PYTHONPATH": str(folder)}
    result = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    for words in ("another numpy", "libtorch.so is missing", "pip install 'pandas>=2.2' --force"):
        assert words in result.stdout


@pytest.mark.parametrize(
    ("required", "code"), [("click>=999", "package-version"), ("no-such-one", "package-missing")]
)
def test_old_and_missing_packages(required, code):
    check = checks._package(Requirement(required), "error")
    assert (check.status, check.code) == ("error", code) and required in check.cure


def test_a_disabled_extension_and_a_kernel_of_another_environment(folder, monkeypatch):
    files = {
        "labconfig/page_config.json": {"disabledExtensions": {"anywidget": True}},
        "kernels/python3/kernel.json": {"argv": ["/other/bin/python"], "display_name": "Other"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(json.dumps(content))
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", str(folder))
    monkeypatch.setenv("JUPYTER_PATH", str(folder))
    fixes = {check.code: check.cure for check in checks.widgets() if check.status != "ok"}
    assert fixes.keys() == {"extension-disabled", "kernel-elsewhere"}
    assert "labextension enable anywidget" in fixes["extension-disabled"]


@pytest.mark.gpu
def test_gpus(shardviz):
    *_, check = checks.devices(2, None)  # the whole checkup would ask for Jupyter
    assert check.name == "all-reduce (cuda)" and "right on 2 of 2 ranks" in check.found
    assert "(cuda)" in shardviz("buckets log.csv --ranks 2 --device cuda").stdout
