import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from shardviz.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with a log whose items put 6, 1, 1 and 0 ids on 4 ranks of 100 rows each."""
    monkeypatch.chdir(tmp_path)
    items = [0, 1, 2, 3, 3, 99, 100, 299]
    rows = "".join(f"{user},{item},0.5\n" for user, item in enumerate(items))
    Path("log.csv").write_text(f"user,item,score\n{rows}")
    return tmp_path


@pytest.fixture
def shardviz():
    """Run a command line in this process, whose ranks are kept, and check its exit status."""

    def run(line, status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result

    return run
