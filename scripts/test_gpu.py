"""Run every GPU test and benchmark with this interpreter's own torch, and without Jupyter.

Packages that the interpreter lacks go into .venv-gpu, so nothing of its own changes, and no
network is needed if it lacks none. Arguments go to pytest.
"""

import platform
import site
import subprocess
import sys
import time
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOR_NOTEBOOKS = ("anywidget", "ipywidgets", "jupyterlab")
TOOLS = ("hypothesis", "pytest>=8", "pytest-timeout")


def describe_machine():
    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no torch. Name one that has: make test-gpu PYTHON=...")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU, so no GPU test can run.")
    gpus = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{gpus}, Python {platform.python_version()}, torch {torch.__version__}, NCCL {nccl}"


def prepared_python(folder):
    """An interpreter that sees this one's packages, even those of a virtual environment."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python3*/site-packages")
    own = [
        path for path in [site.getusersitepackages(), *site.getsitepackages()] if path in sys.path
    ]
    (packages / "lent.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in own)
    )
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [one for one in declared if not one.startswith(("torch", *FOR_NOTEBOOKS))]
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted, *TOOLS], check=True)
    return python


def run_all(python, arguments):
    """Whether the tests and the benchmarks all passed."""
    # Other test files need references or Jupyter just to be imported.
    files = [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()
    ]
    options = ["-o", "addopts=--import-mode=importlib", "-m", "gpu", "-ra", "--timeout=120"]
    commands = [
        ["pytest", *options, "--durations=5", *arguments, *files],
        ["tests.benchmarks", "--gpu", "--scale=1"],
    ]
    codes = [subprocess.run([python, "-m", *command], cwd=ROOT).returncode for command in commands]
    return not any(codes)


if __name__ == "__main__":
    began, machine = time.monotonic(), describe_machine()
    passed = run_all(prepared_python(ROOT / ".venv-gpu"), sys.argv[1:])
    print(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s on {machine}")
    sys.exit(not passed)
