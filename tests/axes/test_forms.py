"""JAX's and DTensor's forms, in and out, and their tiles against ours."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import shardviz as sv
from tests.axes.cases import random_shape, random_sharding, seeds
from tests.axes.shardy import ROOT
from tests.references import require

MESH = {"x": 2, "y": 4}


def check_jax_tiles():
    """Runs in a process with 12 devices."""
    import jax

    for rng in seeds(60):
        sizes = rng.choice([{"x": 2, "y": 3, "z": 2}, {"x": 12}, {"x": 4, "y": 2}])
        count = sv.axes.Mesh(sizes).size
        mesh = sv.axes.Mesh(sizes, device_ids=rng.sample(range(12), count))
        shape = random_shape(rng, [24, 48], least=0, most=5)
        ours = sv.axes.as_sharding(
            random_sharding(rng, mesh, len(shape), sub_axes=False), mesh=mesh
        )
        theirs = ours.to_named_sharding()
        assert sv.axes.as_sharding(theirs, ndim=len(shape)) == ours
        held, indices = sv.axes.tiles(shape, theirs), theirs.devices_indices_map(shape)
        for rank, device in enumerate(held.tiles["device"]):
            expected = zip(indices[jax.devices()[device]], shape, strict=True)
            assert held.slices(rank) == tuple(slice(*span.indices(n)[:2]) for span, n in expected)

    data = np.arange(48, dtype=np.int16).reshape(4, 12)
    mesh = jax.make_mesh((2, 6), ("a", "b"))
    array = jax.device_put(data, jax.NamedSharding(mesh, jax.P(None, ("b", "a"))))
    held = sv.axes.tiles(array)
    for shard in array.addressable_shards:
        assert (data[held.slices(shard.device.id)] == shard.data).all()
        assert held.tiles["bytes"][shard.device.id] == shard.data.nbytes
    assert sv.axes.tiles(jax.numpy.ones(3)).slices(0) == (slice(0, 3),)
    plan = sv.axes.resolve(sv.axes.transpose(array), operands=[array.sharding])
    assert plan.results[0].to_partition_spec() == jax.P(("b", "a"), None)


def test_tiles_equal_jaxs():
    require("jax")
    code = "from tests.axes.test_forms import check_jax_tiles; check_jax_tiles()"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "12", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, env=environment)


def test_partition_specs_in_and_out():
    jax = require("jax")
    mesh = jax.sharding.AbstractMesh((2, 4), ("x", "y"))
    for spec, text in [
        (jax.P(("y", "x"), None), '[{"y", "x"}, {}]'),
        (jax.P(jax.P.UNCONSTRAINED, "x"), '[{?}, {"x"}]'),
        (jax.P("x", None, unreduced={"y"}), '[{"x"}, {}], unreduced={"y"}'),
    ]:
        sharding = sv.axes.as_sharding(spec, mesh=mesh)
        assert (str(sharding), sharding.to_partition_spec()) == (text, spec)
    assert str(sv.axes.as_sharding(jax.P("x"), mesh=mesh, ndim=3)) == '[{"x"}, {}, {}]'


def test_tiles_equal_dtensors_local_shards():
    def check():
        import torch
        import torch.distributed as dist
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
        from torch.distributed.tensor.placement_types import _StridedShard

        ours = sv.axes.Mesh({"x": 2, "y": 2})
        mesh = ours.to_device_mesh()
        assert sv.axes.as_mesh(mesh) == ours
        plain = list(itertools.product([Replicate(), Shard(0), Shard(1), Shard(2)], repeat=2))
        strided = (_StridedShard(0, split_factor=2), Shard(0))
        cases = [
            *itertools.product([(8, 4, 2), (5, 6, 1)], plain),
            ((8, 3), strided),
            ((6, 3), strided),
        ]
        for shape, placements in cases:
            whole = torch.arange(np.prod(shape)).reshape(shape)
            array = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            held = sv.axes.tiles(array)
            assert whole[held.slices(dist.get_rank())].equal(array.to_local()), (shape, placements)
            assert held.sharding.to_placements(shape) == placements
        partial = DTensor.from_local(torch.ones(2, 2), mesh, [Partial(), Shard(1)])
        return len(cases), str(sv.axes.tiles(partial).sharding)

    with sv.Cluster(4) as cluster:
        assert cluster.run(check) == [(34, '[{}, {"y"}], unreduced={"x"}')] * 4


def test_placements_that_cannot_be_expressed():
    types = require("torch.distributed.tensor.placement_types")
    for placements, message in [
        ([types.Shard(0)], "takes 2 placements"),
        ([types.Shard(2), types.Replicate()], "names a dim that a 2-dim tensor lacks"),
        ([types.Partial("max"), types.Replicate()], "partial sum"),
        ([types._StridedShard(0, split_factor=3), types.Replicate()], "separate stripes"),
        ([types._StridedShard(0, split_factor=4), types.Shard(0)], "no multiple of 4"),
    ]:
        with pytest.raises(sv.InputError, match=message):
            sv.axes.tiles((9, 8), placements, mesh=MESH)


@pytest.mark.parametrize(
    ("text", "convert", "message"),
    [
        ('[{"y":(1)2}]', lambda s: s.to_tuple(), "cannot express the sub-axis"),
        ('[{"y":(1)2}]', lambda s: s.to_placements(), "cannot express the sub-axis"),
        ('[{"x"}p1]', lambda s: s.to_partition_spec(), "no priorities"),
        ('[{"x", ?}]', lambda s: s.to_partition_spec(), "fixed or unconstrained"),
        ("[{?}]", lambda s: s.to_placements(), "no open dims"),
        ('[{}], unreduced={"x"}', lambda s: s.to_tuple(), "Use to_partition_spec"),
        ('[{"x", "y"}]', lambda s: s.to_placements((10,)), "8 does not divide 10"),
    ],
)
def test_a_form_that_cannot_express_a_sharding_says_why(text, convert, message):
    with pytest.raises(sv.InputError, match=message):
        convert(sv.axes.as_sharding(text, mesh=MESH))


def test_a_sharding_that_carries_its_mesh_follows_a_new_one():
    rows, wider = sv.axes.as_sharding(("x", None), mesh=MESH), {"x": 8, "y": 1}
    columns = sv.axes.as_sharding((None, "x"), mesh=MESH)
    assert sv.axes.tiles((8, 8), rows).rerun(mesh=wider).slices(1)[0] == slice(1, 2)
    move = sv.axes.reshard_plan((8, 8), rows, columns)
    plan = sv.axes.resolve(sv.axes.elementwise((8, 8)), operands=[rows], results=[columns])
    for report in (move, plan):
        assert report.rerun(mesh=wider).moved_bytes == 8 * 7 * 4
        with pytest.raises(sv.InputError, match="Unknown mesh axis 'x'"):
            report.rerun(mesh={"data": 8})


def test_a_reshard_of_an_array_has_its_dtype():
    move = sv.axes.reshard_plan(np.ones(8, np.int16), ("x",), None, mesh={"x": 2})
    assert move.moved_bytes == move.rerun(mesh={"x": 2}).moved_bytes == 8 * 2


def test_sub_axes_and_uneven_dims_as_the_notation_defines_them():
    held = sv.axes.tiles((7,), '[{"y":(2)3, "y":(1)2}]', mesh={"y": 12})
    for rank in range(12):
        index = rank // 2 % 3 * 2 + rank // 6
        assert held.slices(rank) == (slice(min(2 * index, 7), min(2 * index + 2, 7)),)
    assert held.locate([6]) == [8, 9]
    with pytest.raises(sv.InputError, match="no rank 12"):
        held.slices(12)
    with pytest.raises(sv.InputError, match="does not say how it is sharded"):
        sv.axes.tiles(np.ones(3))
