"""What a reshard costs, and what it is called."""

import numpy as np
import pytest

import shardviz as sv
from tests.axes import shardy
from tests.axes.cases import random_mesh, random_shape, random_sharding, seeds


@pytest.mark.parametrize(
    ("mesh", "shape", "source", "target", "elements"),
    [
        ("x=4, y=2", (16, 16, 16), '[{"y"}, {}, {"x"}]', '[{}, {"x", "y"}, {}]', 3584),
        ("x=2, y=2", (8, 8), '[{"x"}, {"y"}]', '[{"y"}, {"x"}]', 32),
        ("x=2, y=3", (6,), '[{"x"}]', '[{"y"}]', 6),
        ("x=4", (64,), '[{}], unreduced={"x"}', "[{}]", 4 * 2 * 48),
        ("x=4", (64,), '[{}], unreduced={"x"}', '[{"x"}]', 4 * 48),
        ("x=2, y=2", (8, 8), '[{"x"}, {}], unreduced={"y"}', '[{}, {"y"}]', 4 * 16 + 4 * 16),
        ("x=1024, y=1024", (2**56,), '[{"x"}]', "[{}]", 2**76 - 2**66),
    ],
)
def test_known_costs(mesh, shape, source, target, elements):
    assert sv.axes.reshard_plan(shape, source, target, mesh=mesh).moved_bytes == 4 * elements


def test_the_cost_is_what_each_rank_lacks():
    for rng in seeds(40):
        mesh, shape = random_mesh(rng, (2, 3, 4)), random_shape(rng, [1, 5, 6, 8])
        ends = [random_sharding(rng, mesh, len(shape)) for _ in "ab"]
        old, new = (sv.axes.tiles(shape, end, mesh=mesh) for end in ends)
        lacking = []
        for rank in range(mesh.size):
            needed = np.zeros(shape, bool)
            needed[new.slices(rank)] = True
            needed[old.slices(rank)] = False
            lacking.append(needed.sum())
        plan = sv.axes.reshard_plan(shape, *ends, mesh=mesh, dtype="int8")
        assert plan.loads["received_bytes"].tolist() == lacking
        traffic = plan.traffic
        assert np.bincount(traffic["target"], traffic["bytes"], mesh.size).tolist() == lacking


def test_replicas_share_the_sending():
    plan = sv.axes.reshard_plan((8, 8), ("x", None), None, mesh={"x": 4, "y": 2})
    assert plan.traffic.groupby("source")["bytes"].sum().tolist() == [3 * 64] * 8


def test_peak_memory_is_the_old_tile_beside_the_new():
    def peak(source, target):
        return sv.axes.reshard_plan((64,), source, target, mesh={"x": 4}, dtype="int8").peak_bytes

    assert (peak(("x",), None), peak(("x",), ("x",))) == (16 + 64, 16)
    assert peak('[{}], unreduced={"x"}', ("x",)) == 64 + 3 * 16


NAMES = {"all_slice": "slice", "collective_permute": "permute"}


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ('[{"x"}, {}]', '[{"x"}, {}]'),
        ('[{"x"}, {}]', '[{"x", "y"}, {"z"}]'),
        ('[{"x", "y"}, {"z"}]', '[{"x":(1)2}, {}]'),
        ('[{"x", "y"}, {}]', '[{"x"}, {"y"}]'),
        ('[{"x"}, {"y"}]', '[{"x"}, {"z"}]'),
        ('[{"x", "y"}, {}]', '[{"y", "x"}, {}]'),
        ('[{"x"}, {"y"}]', '[{}, {"y", "x", "z"}]'),
    ],
)
def test_patterns_are_shardys_collectives(source, target):
    mesh, shape = sv.axes.Mesh({"x": 4, "y": 2, "z": 2}), (32, 32)
    body = f"%r = sdy.reshard %a0 <@mesh, {target}> : {shardy.tensor(shape)}"
    theirs = shardy.collectives(mesh, [shardy.annotated(shape, source)], body, shape)
    named = [NAMES.get(name, name.replace("_", "-")) for name in theirs]
    expected = "mix" if named[1:] else (named or ["none"])[0]
    assert sv.axes.reshard_plan(shape, source, target, mesh=mesh).pattern == expected


def test_reductions_fuse_where_shardy_fuses_them():
    mesh, shape, fused = sv.axes.Mesh({"x": 4, "y": 2, "z": 2}), (64, 64), 0
    for rng in seeds(150):
        pending = rng.choice(['"x"', '"y"', '"y", "z"', '"x":(1)2'])
        source = rng.choice(
            ["[{}, {}]", "[{}, {}]", '[{"x":(2)2}, {}]' if pending != '"x"' else '[{}, {"z"}]']
        )
        target = random_sharding(rng, mesh, 2)
        kind = shardy.tensor(shape)
        partial = f"{source}, unreduced={{{pending}}}"
        body = (
            f"%s = sdy.all_reduce {{{pending}}} %a0 out_sharding=<@mesh, {source}> : "
            f"{kind}\n%r = sdy.reshard %s <@mesh, {target}> : {kind}"
        )
        theirs = shardy.collectives(mesh, [shardy.annotated(shape, partial)], body, shape)
        ours = sv.axes.reshard_plan(shape, partial, target, mesh=mesh).pattern
        # Shardy may also scatter to a place that it then leaves; we count the direct route.
        has_detour = bool({"collective_permute", "all_to_all"} & set(theirs))
        # Newer releases also scatter by parts of an axis, in any order.
        by_parts = shardy.release() >= (0, 12, 1) and ":" in pending + target
        if "reduce-scatter" in ours or not (has_detour or by_parts):
            assert ("reduce-scatter" in ours) == ("reduce_scatter" in theirs), (partial, target)
        fused += "reduce-scatter" in ours
    assert fused > 10


def test_a_move_between_meshes():
    source = sv.axes.as_sharding(("x",), mesh={"x": 4})
    target = sv.axes.as_sharding(("x",), mesh=sv.axes.Mesh({"x": 4}, device_ids=[1, 0, 2, 3]))
    plan = sv.axes.reshard_plan((8,), source, target)
    assert (plan.pattern, plan.traffic.values.tolist()) == ("permute", [[0, 1, 8], [1, 0, 8]])
    with pytest.raises(sv.InputError, match="has 4 ranks and the target's 2"):
        sv.axes.reshard_plan((8,), source, None, mesh={"x": 2})
