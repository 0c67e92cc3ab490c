import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardviz as sv
from tests.references import require
from tests.splits import interpreted, reference


def test_the_kernels_give_the_rules_bits_under_the_interpreter():
    require("triton")
    result = subprocess.run(  # Triton reads the switch as kernels are defined
        [sys.executable, "-m", "tests.splits.interpreted"],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.stdout == "equal\n", result.stderr


@pytest.mark.gpu
def test_the_kernels_give_the_rules_bits_on_a_gpu():
    interpreted.check("cuda")


@pytest.mark.gpu
def test_cuda_ids_stay_on_their_device():
    ids = torch.arange(1_000_000)
    for ours, theirs in zip(sv.splits.split_nodes(ids.cuda()), reference.gigl(ids), strict=True):
        assert ours.is_cuda and torch.equal(ours.cpu(), theirs)
