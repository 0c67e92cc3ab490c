"""Any input gives a result or an InputError, and input past the limits is refused."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardviz as sv
from tests.axes.cases import (
    MATMUL,
    random_conflict,
    random_mesh,
    random_rule,
    seeds,
    with_pending_sums,
)

MESH = {"x": 4, "y": 6}
TOKENS = [
    *"[]{}()<>,:=?@\"'\\ 0129ijz_p\n\x00é\ud800",
    '"x"',
    '"y"',
    "->",
    "None",
    "9" * 30,
    "\\FF",
]
TOKENS += ["unreduced", "replicated", "reduction", "custom", "mesh", "device_ids"]
TEXTS = [
    '<@m, [{"x":(1)2, ?}p1, {"y"}], unreduced={"x":(2)2}>',
    '<mesh<["x"=2, "y"=2], device_ids=[0, 2, 1, 3]>, [{"x"}]>',
    "P(('x', 'y'), None)",
    '<["x"=2, "y"=2], device_ids=[0, 2, 1, 3]>',
    "x=4, y=2",
    "([ij, k], [])->([i, j]) {i=8, j=16, k=32} reduction={k} blocked_propagation={i}, custom",
]
ATOMS = [None, True, -1, 0, 1, 2, 3, 2**70, 1.5, float("nan"), b"x", "", "x", "y", "[{}]", "best"]
ATOMS += ["ij,jk", slice(1, None), np.ones((2, 3)), np.array(2), np.float32, object(), range(2**40)]
values = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["x", "y", "", 1]), inner, max_size=2)
    ),
    max_leaves=6,
)
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 6, 2**40]), max_size=3).map(tuple) | values


def attempt(function, *args, **options):
    with contextlib.suppress(sv.InputError):
        return function(*args, **options)


def read_all_ways(text):
    for read in (sv.axes.as_mesh, sv.axes.as_rule):
        if value := attempt(read, text):
            assert read(str(value)) == value
    if sharding := attempt(sv.axes.as_sharding, text, mesh=MESH):
        assert sv.axes.as_sharding(str(sharding), mesh=sharding.mesh) == sharding


@given(st.text(max_size=40))
def test_any_text(text):
    read_all_ways(text)


def test_damaged_text():
    for rng in seeds(1500):
        text = rng.choice(TEXTS)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *TOKENS]) + text[at + rng.randint(0, 2) :]
        read_all_ways(text)


@settings(max_examples=200)
@given(st.sampled_from([*MATMUL, "shapes", "dtype", "strategy", "op"]), values)
def test_any_argument_of_resolve(name, value):
    repr(attempt(sv.axes.resolve, **{**MATMUL, name: value}))


@settings(max_examples=150)
@given(shapes, values, values)
def test_any_argument_of_reshard_plan_and_tiles(shape, first, second):
    repr(attempt(sv.axes.reshard_plan, shape, first, second, mesh=MESH))
    repr(attempt(sv.axes.tiles, shape, first, mesh=MESH))
    attempt(sv.axes.as_sharding, first, mesh=MESH, ndim=second)
    attempt(sv.axes.Mesh, first, device_ids=second)
    attempt(sv.axes.tiles((4, 4), mesh=MESH).locate, first)


@settings(max_examples=200)
@given(shapes, shapes, values)
def test_any_argument_of_a_builder(first, second, value):
    axes = sv.axes
    rules = [
        *(attempt(f, first, second) for f in (axes.matmul, axes.elementwise, axes.reshape)),
        *(attempt(f, first, dims=value) for f in (axes.transpose, axes.reduce, axes.reverse)),
        *(attempt(f, first, second, dim=value) for f in (axes.concatenate, axes.sort, axes.gather)),
        *(attempt(f, first, value) for f in (axes.slice, axes.pad, axes.reshape)),
        attempt(axes.einsum, value, first, second),
        attempt(axes.convolution, first, second),
        *(
            attempt(axes.convolution, (2, 2, 8), (2, 2, 3), **{k: value})
            for k in ("stride", "padding")
        ),
    ]
    for rule in filter(None, rules):
        repr(attempt(axes.resolve, rule, mesh=MESH))


def test_any_conflict_can_be_shown_and_saved(tmp_path):
    """With empty and size-1 dims, size-1 axes, partial sums, and every strategy."""
    for rng in seeds(40):
        mesh = random_mesh(rng, (1, 2, 3, 4))
        rule = attempt(sv.axes.as_rule, str(random_rule(rng, sizes=[0, 1, 2, 5, 8, 2**14], most=4)))
        if rule is None:
            continue
        case = with_pending_sums(rng, random_conflict(rng, mesh, rule))
        strategy = rng.choice(["shardy", "erase", "common_prefix", "best"])
        if plan := attempt(sv.axes.resolve, **case, strategy=strategy):
            assert plan.traffic["bytes"].sum() == plan.moved_bytes or plan.moved_bytes >= 2**63
            assert sv.load(plan.save(tmp_path / "plan"))._repr_html_() == plan._repr_html_()
            assert plan._make_view().rank_page(mesh.size - 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: sv.axes.as_mesh({"x": 2**10, "y": 2**11}),
        lambda: sv.axes.as_mesh({f"a{n}": 1 for n in range(33)}),
        lambda: sv.axes.as_sharding("[" + "{}, " * 64 + "{}]", mesh=MESH),
        lambda: sv.axes.as_sharding("[" * 200_000, mesh=MESH),
        lambda: sv.axes.as_sharding("[{" + '"x", ' * 15_000 + '"x"}]', mesh=MESH),
        lambda: sv.axes.as_rule("(" + "[i], " * 1024 + "[i])->() {i=2}"),
        lambda: sv.axes.tiles((2**30, 2**30), mesh=MESH),
        lambda: sv.axes.tiles(range(2**40), mesh=MESH),
        lambda: sv.axes.resolve("([i, j])->([i]) {i=9999999999, j=9999999999}", mesh=MESH),
        lambda: sv.axes.reshard_plan((8192,), ("x",), None, mesh={"x": 8192}).traffic,
    ],
)
def test_limits(call):
    with pytest.raises(sv.InputError, match=r"past the limit|for up to 4,096 ranks"):
        call()


def test_deep_nesting_is_refused_without_recursion():
    nested = ["x"]
    for _ in range(5000):
        nested = [nested]
    for value in ("[" * 50_000, "(" * 50_000, nested):
        with pytest.raises(sv.InputError):
            sv.axes.as_sharding(value, mesh=MESH)
        for name in [*MATMUL, "shapes", "dtype", "strategy"]:
            with pytest.raises(sv.InputError):
                sv.axes.resolve(**{**MATMUL, name: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operands": ['[{"x"}, {}]']}, "has 2 operands, .* but it has 1"),
        ({"operands": ['[{"x"}]', None]}, "In operand 0: .* has 1 dims, but the shape"),
        ({"results": ['[{"q"}, {}]']}, "In result 0: Unknown mesh axis 'q'"),
        ({"results": ['<mesh<["q"=8]>, [{}, {}]>']}, "result 0 is on {'q': 8}"),
        ({"results": ['[{}, {}], unreduced={"x"}']}, "on which it is to stay unreduced"),
        ({"shapes": [(8, 32), (32,), (8, 16)]}, r"gives operand 1 the dims \[k, j\]"),
        ({"shapes": [(8, 32), (31, 16), (8, 16)]}, "Dim 0 of operand 1 has length 31"),
        ({"strategy": "bets"}, "Did you mean 'best'"),
        ({"dtype": "float33"}, "Unknown dtype"),
        ({"mesh": None}, "does not carry its mesh"),
    ],
)
def test_bad_arguments_of_resolve_are_named(changes, message):
    with pytest.raises(sv.InputError, match=message):
        sv.axes.resolve(**{**MATMUL, **changes})
