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


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize(("key", "shift"), [("i64", 55), ("i32", 23)])
@pytest.mark.parametrize(
    "name", ["_hash_all", "_top_bytes", "_settle", "_count_labels", "_scatter"]
)
def test_the_kernels_compile_for_an_h100(name, key, shift):
    # The interpreter runs any Python, and so passes much that the compiler refuses.
    triton = require("triton")
    from shardviz.splits.kernels import gpu

    kernel, constants = getattr(gpu, name), {"shift": shift, "block": gpu.BLOCK}
    types = {"tops": "*u8", "labels": "*u8", "counts": "*i64", "starts": "*i64", "count": "i32"}
    types |= dict.fromkeys(["salt", "last_train", "last_val"], key)
    types |= dict.fromkeys(constants, "constexpr")
    signature = {one: types.get(one, f"*{key}") for one in kernel.arg_names}
    used = {one: value for one, value in constants.items() if one in signature}
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    assert triton.compile(triton.compiler.ASTSource(kernel, signature, used), target).asm["cubin"]


@pytest.mark.gpu
def test_the_kernels_give_the_rules_bits_on_a_gpu():
    interpreted.check("cuda")


@pytest.mark.gpu
def test_cuda_ids_stay_on_their_device():
    ids = torch.arange(1_000_000)
    for ours, theirs in zip(sv.splits.split_nodes(ids.cuda()), reference.gigl(ids), strict=True):
        assert ours.is_cuda and torch.equal(ours.cpu(), theirs)
