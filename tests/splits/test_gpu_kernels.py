import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardviz as sv
from tests.compute.triton_compiler import compiled_kernels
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


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize(
    ("dtype", "count", "salt", "last"),
    [
        (torch.int64, 1, 1, (1, 1)),
        (torch.int64, 32, -(2**62), (2**30, 2**62)),
        (torch.int32, 1, 0, (-1, 1)),
        (torch.int32, 5, 0, (2**29, 2**31 - 1)),
    ],
)
def test_the_kernels_compile_for_an_h100(dtype, count, salt, last):
    keys, shift = torch.arange(count, dtype=dtype), 8 * dtype.itemsize - 9
    with compiled_kernels() as names:
        from shardviz.splits.kernels import gpu

        gpu.hashes(keys, salt)
        labels, *_ = gpu.top_bytes(keys, salt, shift)
        gpu.settle(keys, salt, shift, last, labels)
        gpu.by_label(keys, labels)
    assert names == {"_hash_all", "_top_bytes", "_settle", "_count_labels", "_scatter"}


@pytest.mark.gpu
def test_the_kernels_give_the_rules_bits_on_a_gpu():
    interpreted.check("cuda")


@pytest.mark.gpu
def test_cuda_ids_stay_on_their_device():
    ids = torch.arange(1_000_000)
    for ours, theirs in zip(sv.splits.split_nodes(ids.cuda()), reference.gigl(ids), strict=True):
        assert ours.is_cuda and torch.equal(ours.cpu(), theirs)
