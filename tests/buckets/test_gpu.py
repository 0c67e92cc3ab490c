"""What CUDA tensors use, against the CPU's kernels. Without a GPU, Triton's interpreter runs it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shardviz as sv
from shardviz.buckets.kernels.cpu import sort_on_cpu
from shardviz.buckets.model import jagged
from shardviz.buckets.on_rank import Request, engines, loads, summarize
from tests.buckets.references import CASES, random_batch, random_layout
from tests.references import require


def compare_sorts(device):
    from shardviz.buckets.kernels.gpu import sort_on_gpu

    for seed in range(CASES // 25):
        random = np.random.default_rng(seed)
        narrow, world = seed % 3 == 1, [8, 1, 3, 40, 5][seed % 5]
        layout = random_layout(random, world, managed=seed % 4 == 3, narrow=narrow)
        sizes = random.integers(0, 400 if seed else 1, len(layout.features)).tolist()
        parts = random_batch(random, layout, sizes, np.int32 if narrow else np.int64)
        here, there = (
            jagged.from_parts(*(part.to(to) for part in parts), layout.features, None, sizes)
            for to in ("cpu", device)
        )
        traced = seed % 7 > 0
        ours, expected = (
            sort_on_gpu(there, layout._arrays, traced),
            sort_on_cpu(here, layout._arrays, traced),
        )
        for one, other in zip(ours[: 2 + traced], expected, strict=False):
            assert one.dtype == other.dtype and torch.equal(one.cpu(), other), seed


def test_triton_kernels_under_the_interpreter():
    require("triton")
    script = "from tests.buckets.test_gpu import compare_sorts; compare_sorts('cpu')"
    environment = {**os.environ, "TRITON_INTERPRET": "1"}  # read as Triton is imported
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize(
    ("name", "width"), [("_route", "*i64"), ("_route", "*i32"), ("_place", "*i64")]
)
def test_triton_kernels_compile_for_an_h100(name, width):
    # The interpreter passes much that the compiler refuses.
    triton = require("triton")
    from shardviz.buckets.kernels import gpu

    kernel = getattr(gpu, name)
    constants = {
        "features": 26,
        "fields": 8,
        "world": 8,
        "scanned": 8,
        "block": gpu.BLOCK,
        "traced": True,
    }
    constants = {one: value for one, value in constants.items() if one in kernel.arg_names}
    types = {"ranks": "*i16", "count": "i32", "samples": "i32"}
    types |= dict.fromkeys(["ids", "local_ids", "new_ids"], width)
    types |= dict.fromkeys(["new_lengths", "block_counts"], "*i32")
    types |= dict.fromkeys(constants, "constexpr")
    signature = {one: types.get(one, "*i64") for one in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.gpu
def test_triton_kernels_on_a_gpu():
    compare_sorts("cuda")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_counting_in_plain_torch_equals_the_cpu_kernels(device, monkeypatch):
    log = sv.datasets.click_log(6000)
    data = {name: torch.tensor(log[name].values) for name in log}
    data["item_id"] = torch.stack([data["item_id"], data["item_id"] * 7 - 30], 1)
    request = Request(sv.buckets.Layout(sv.datasets.click_tables(), 7), 100, 10**6, True)
    expected = summarize(data, request, group=None)
    monkeypatch.setattr(loads, "engine_for", lambda _: engines.Engine(torch.device(device)))
    actual = summarize(data, request, group=None)
    for name in ("cells", "steps", "traffic", "notes", "unique_cells", "slices", "hot"):
        np.testing.assert_equal(getattr(actual, name), getattr(expected, name), name)
    assert actual.trials == expected.trials and len(actual.trials) == 3
