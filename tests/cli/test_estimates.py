import json
from pathlib import Path

from tests.programs.test_sweep import SCRIPT

LINE = "trace --world-size 1 {} --fail-on error train.py --batch 16384 --width 4096"


def test_a_pipeline_fails_once_its_model_no_longer_fits(shardviz):
    Path("train.py").write_text(SCRIPT)
    fitting = shardviz(LINE.format("--hardware h100 --suggest")).stdout
    assert "It fits in" in fitting and "nothing to suggest" in fitting
    full = shardviz(LINE.format("--hardware h100,memory_bytes=4e8 --json"), status=1)
    assert "reached by does-not-fit" in full.stderr
    assert [one["kind"] for one in json.loads(full.stdout)] == ["program", "estimate"]


def test_bad_hardware_is_refused_before_the_script_runs(shardviz):
    Path("train.py").write_text("raise SystemExit('it ran')")
    for hardware, words in {
        "h10": "Did you mean 'h100'",
        "h100,memory_bytes=96GB": "needs a number",
        "h100,memory=96e9": "memory_bytes",
    }.items():
        assert words in shardviz(LINE.format(f"--hardware {hardware}"), status=2).stderr
