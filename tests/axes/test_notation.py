"""Shardy's text: what is read prints as Shardy prints it, and what is wrong is named."""

import pytest

import shardviz as sv
from tests.axes import shardy
from tests.axes.cases import random_mesh, random_rule, random_sharding, seeds

MESH = {"x": 4, "y": 8, "z": 6}


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        '[{"x", "y":(1)4}, {}]',
        '[{"x", ?}p1, {?}p0, {"z":(2)3}p12]',
        '[{"y":(2)2}], replicated={"x", "y":(4)2}, unreduced={"z"}',
    ],
)
def test_a_sharding_prints_as_shardy_prints_it(text):
    theirs = shardy.printed(f"#sdy.sharding<@mesh, {text}>")
    assert f"#sdy.sharding<@mesh, {sv.axes.as_sharding(theirs, mesh=MESH)}>" == theirs


@pytest.mark.parametrize(
    "text", ["<[]>", '<["x"=4, "y"=2]>', '<["a"=2, "b"=2], device_ids=[3, 0, 2, 1]>']
)
def test_a_mesh_prints_as_shardy_prints_it(text):
    theirs = shardy.printed(f"#sdy.mesh{text}")
    assert f"#sdy.mesh{sv.axes.as_mesh(theirs)}" == theirs


def test_a_rule_prints_as_shardy_prints_it():
    texts = [str(random_rule(rng, most=22)) for rng in seeds(40)]
    texts += [
        "([i, j])->([i]) {i=2, j=4} reduction={j} blocked_propagation={i}, custom",
        "([])->([])",
    ]
    for text in texts:
        theirs = shardy.printed(f"#sdy.op_sharding_rule<{text}>")
        assert f"#sdy.op_sharding_rule<{sv.axes.as_rule(theirs)}>" == theirs


def test_names_survive_shardys_escapes_and_our_own():
    name = '数据 "q" \\ \n'
    mesh = sv.axes.Mesh({name: 2})
    assert sv.axes.as_mesh(str(mesh)) == mesh
    assert sv.axes.as_mesh(shardy.printed(f"#sdy.mesh{mesh}")) == mesh


def test_printing_and_reading_are_inverses():
    for rng in seeds(100):
        mesh = random_mesh(rng)
        text = random_sharding(rng, mesh, rng.randint(0, 5))
        assert str(sv.axes.as_sharding(text, mesh=str(mesh))) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[{"y":(1)2, "y":(2)4}]', '[{"y"}]'),
        ('<mesh<["w"=2]>, [{"w"}]>', '[{"w"}]'),
        ("P(('x', 'y'), None)", '[{"x", "y"}, {}]'),
        ('(None, "z")', '[{}, {"z"}]'),
        ('#sdy.sharding_per_value<[<@mesh, [{"x"}]>]>', '[{"x"}]'),
        ("jax.P(P.UNCONSTRAINED, 'x', unreduced={'y'})", '[{?}, {"x"}], unreduced={"y"}'),
    ],
)
def test_other_spellings(text, expected):
    assert str(sv.axes.as_sharding(text, mesh=MESH)) == expected


def test_a_mesh_is_pasted_with_its_declaration():
    line = 'sdy.mesh @mesh = <["x"=4]>'
    for text in (line, line + ' {stablehlo.mesh = {axes = [{name = "x"}]}} loc(#loc)'):
        assert sv.axes.as_mesh(text).shape == {"x": 4}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[Shard(-1), Replicate(), Partial()]", '[{}, {"x"}], unreduced={"z"}'),
        ("(Partial(sum), Shard(dim=0), Shard(dim=0))", '[{"y", "z"}, {}], unreduced={"x"}'),
        ("[_StridedShard(0, split_factor=8), Shard(0), Replicate()]", '[{"y", "x"}, {}]'),
    ],
)
def test_placements_as_suggestions_and_torch_print_them(text, expected):
    assert str(sv.axes.as_sharding(text, mesh=MESH, ndim=2)) == expected


def test_a_syntax_error_points_at_the_character():
    with pytest.raises(sv.InputError) as raised:
        sv.axes.as_sharding('[{"x"}, {y}]', mesh=MESH)
    first, excerpt, pointer, _ = str(raised.value).splitlines()
    assert "character 10" in first and "an axis name in quotes" in first
    assert excerpt[pointer.index("^")] == "y"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"x"}, {"x"}]', "in dim 0 and again in dim 1"),
        ('[{"x"}], unreduced={"x"}', "again in unreduced"),
        ('[{"y":(1)4}, {"y":(2)4}]', r"ranges \[1, 4\) and \[2, 8\) meet"),
        ('[{"z":(1)2}, {"z":(3)2}]', r"bounds \[1, 2, 3, 6\] must divide"),
        ('[{"y":(2)3}]', "2 × 3 = 6 must divide the axis's size, 8"),
        ('[{"y":(2)1}]', "a size of at least 2"),
        ("[{}p1]", "empty and closed"),
        ('[{"w"}]', "Unknown mesh axis 'w'"),
        ('[{"x"}', "character 7"),
        ("x", "is an axis, not a sharding"),
    ],
)
def test_an_invalid_sharding_names_the_invariant(text, message):
    with pytest.raises(sv.InputError, match=message):
        sv.axes.as_sharding(text, mesh=MESH)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("([i, j])->([i]) {i=2}", "j has no size"),
        ("([i])->([i]) {i=2, j=2}", "in no tensor"),
        ("([i, i])->([i]) {i=2}", "in operand 0 twice"),
        ("([ij])->([i, j]) {i=1, j=2}", "size 1 but shares a dim"),
        ("([i])->([i]) {i=2} reduction={i}", "cannot be in result 0"),
        ("([i])->([]) {i=2} reduction={i} permutation={i}", "one kind"),
        ("([i])->([i]) {i=2, i=3}", "given twice"),
        ("()->()", "no tensors"),
    ],
)
def test_an_invalid_rule_names_the_invariant(text, message):
    with pytest.raises(sv.InputError, match=message):
        sv.axes.as_rule(text)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"x": 0}, "at least 1, not 0"),
        ({"x": 2.0}, "whole number"),
        ({0: 2}, "non-empty string"),
        ("x=2, x=2", "given twice"),
        ('<["x"=2], device_ids=[0, 0]>', "List each device once"),
        ('<["x"=2], device_ids=[0, 2]>', "0 to 1 in some order"),
        ([2, 2], "not a mesh"),
    ],
)
def test_an_invalid_mesh_is_refused(mesh, message):
    with pytest.raises(sv.InputError, match=message):
        sv.axes.as_mesh(mesh)
