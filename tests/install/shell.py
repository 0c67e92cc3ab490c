"""Commands as a user would run them, with nothing of the checkout on any path."""

import json
import os
import subprocess

INHERITED = ("PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS", "MAKELEVEL", "NUMBA_CACHE_DIR")
SCRIPT = """import torch
torch.distributed.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 100, bias=False).cuda())
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.randn(8, 100, device="cuda")).sum().backward()
    optimizer.step()
"""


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


def assert_it_traces(*shardviz, cwd, **variables):
    (cwd / "train.py").write_text(SCRIPT)
    arguments = "trace", "--world-size", 16, "--json", "train.py"
    report = json.loads(run(*shardviz, *arguments, cwd=cwd, **variables))
    (call,) = report["frames"]["collectives"]
    # A ring all-reduce sends 2 (n - 1) times the gradients, here 100 × 100 floats.
    assert (call["kind"], call["line"], call["moved_bytes"]) == ("all_reduce", 6, 2 * 15 * 40_000)
