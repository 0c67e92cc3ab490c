"""Traces of real ranks, beside torch's own count of the same programs."""

import psutil
import pytest
import torch
import torch.distributed as dist

import shardviz as sv
from tests.programs import torch_models as models
from tests.programs.torch_models import BATCH, TOKENS, WIDTH
from tests.programs.torch_reference import counted_by_torch, kinds

TILE = BATCH * TOKENS * WIDTH * 4


@pytest.mark.parametrize("how", ["data", "tensor", "fully_sharded"])
@pytest.mark.parametrize("name", ["mlp", "attention", "experts", "transformer"])
def test_counts_equal_torchs_and_every_collective_has_a_line(name, how):
    report = sv.programs.trace(models.training_step, name, how, ranks=4)
    assert kinds(report) == counted_by_torch(models.training_step, name, how)
    assert len(report.collectives) > 1 or how == "data"
    for frame in (report.collectives, report.setup):
        assert set(frame["file"]) <= {models.__file__} and all(frame["code"])
    assert str(report.origin) == "Measured on 4 gloo ranks (cpu)"


@pytest.mark.parametrize("how", ["mixed", "hybrid"])
def test_counts_equal_torchs_on_a_mesh_of_two_axes(how):
    report = sv.programs.trace(models.training_step, "transformer", how, ranks=4)
    assert kinds(report) == counted_by_torch(models.training_step, "transformer", how)
    assert report.mesh == {"dp": 2, "tp": 2}
    assert set(report.axes["axes"]) == {"dp", "tp"}


@pytest.mark.parametrize(("how", "groups", "n"), [("tensor", 1, 4), ("mixed", 2, 2)])
def test_a_megatron_mlp_has_one_all_reduce_each_way(how, groups, n):
    found = sv.programs.trace(models.training_step, "mlp", how, ranks=4).collectives
    reduces = found[found["kind"] == "all_reduce"].sort_values("order")
    assert reduces[["phase", "module", "code", "cause"]].to_numpy().tolist() == [
        ["forward", "down", "return self.down(hidden)", "RowwiseParallel output"],
        ["backward", "up", "hidden = F.gelu(self.up(x))", "backward of ColwiseParallel input"],
    ]
    assert list(reduces["moved_bytes"]) == [groups * 2 * (n - 1) * TILE] * 2
    assert list(reduces["axes"]) == [["tp"]] * 2 and not reduces["implicit"].any()


def test_scattering_the_weights_is_listed_apart():
    report = sv.programs.trace(models.training_step, "mlp", "tensor", ranks=4)
    weight = WIDTH * 4 * WIDTH * 4
    assert list(report.setup["moved_bytes"]) == [weight * 3 // 4] * 2
    assert set(report.setup["cause"]) == {"parallelize_module"}
    assert report.moved_bytes == 2 * 6 * TILE
    assert list(report.memory["parameter_bytes"]) == [2 * weight // 4] * 4
    assert dict(zip(report.parameters["name"], report.parameters["sharding"], strict=True)) == {
        "up.weight": "[Shard(0)]",
        "down.weight": "[Shard(1)]",
    }


@pytest.mark.parametrize("name", ["transformer", "recomputed"])
def test_fsdps_prefetches_and_last_reduction_belong_to_their_own_modules(name):
    found = sv.programs.trace(models.training_step, name, "fully_sharded", ranks=4).collectives
    layer = 12 * WIDTH * WIDTH * 4
    for module in ("layers.0", "layers.1"):
        own = found[found["module"] == module].sort_values("order")
        assert list(own["kind"]) == ["all_gather", "all_gather", "reduce_scatter"]
        assert list(own["phase"]) == ["forward", "backward", "backward"]
        assert list(own["moved_bytes"]) == [3 * layer] * 3
        assert all("layer(x)" in code for code in own["code"])
    assert list(found["kind"][found["module"] == "Transformer"]) == ["all_gather", "reduce_scatter"]


def test_a_computed_world_agrees_with_the_real_one():
    real = sv.programs.trace(models.training_step, "transformer", "mixed", ranks=4)
    computed = real.rerun(ranks=None, world_size=4)
    assert str(computed.origin) == "Computed for 4 ranks"
    for name in ("collectives", "setup", "parameters", "memory"):
        ours, theirs = (
            one.frames[name].drop(columns="op", errors="ignore") for one in (computed, real)
        )
        assert ours.equals(theirs), name


def test_a_large_world_allocates_no_weights():
    def step():
        from torch._subclasses.fake_tensor import FakeTensorMode

        models.large_step(1, width=32768)  # 26 GB of weights
        with torch.device("meta"):
            model = models.parallel(models.MLP(), "fully_sharded")
        with FakeTensorMode(allow_non_fake_inputs=True):
            model.to_empty(device="cpu")(torch.ones(1, WIDTH))
        models.training_step("mlp", "data")
        assert f"{torch.randn(3).sum():.1f}" == "3.0"
        assert dist.get_world_size() == 256
        assert psutil.Process().memory_info().rss < 10**9

    report = sv.programs.trace(step, world_size=256)
    found, tile = report.collectives, 2048 * 32768 * 2
    sums = {32 * 2 * 7 * tile, 2 * 255 * 8 * WIDTH * WIDTH * 4}  # of activations, and DDP's
    assert set(found["moved_bytes"][found["kind"] == "all_reduce"]) == sums
    assert "MLP" in set(found["module"])
    assert not report.origin.measured and len(report.memory) == 256
    assert report.findings == []
