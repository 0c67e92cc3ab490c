"""The command line, from a new process to its exit."""

import subprocess
import sys
import tempfile

from tests.benchmarks.harness import Figure, best_time, case


def seconds(*arguments, repeats):
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "shardviz", *arguments]
        return best_time(
            lambda: subprocess.run(line, cwd=folder, check=True, capture_output=True), repeats
        )


@case(scales=False)
def start(scale):
    yield Figure("shardviz --help", seconds("--help", repeats=10), under=0.3)
    yield Figure("shardviz demo", seconds("demo", repeats=2), under=60)
