"""Commands as a user would run them, with nothing of the checkout on any path."""

import os
import subprocess

INHERITED = ("PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS", "MAKELEVEL", "NUMBA_CACHE_DIR")


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in INHERITED}
    environment |= {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def assert_demo_ran(output, folder):
    assert output.count("Measured on 4 gloo ranks") == 3, output
    assert "<html" in (folder / "shardviz-demo.html").read_text("utf-8")
