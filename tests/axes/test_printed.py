"""The quick reader gives what the grammar gives: the same value, or the same error."""

import os
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardviz as sv
from shardviz.axes.notation import printed, shardy
from tests.axes.cases import MATMUL, TRIMMING

MESH = sv.axes.as_mesh({"x": 4, "y": 8, "数": 6, "one": 1, 'y":(2)': 2})
many = settings(
    max_examples=int(os.environ.get("SHARDVIZ_TEST_CASES", 150)), deadline=None, derandomize=True
)


def listed(items, least=0, **options):
    return st.builds(
        str.join,
        st.sampled_from([", ", ","]),
        st.lists(items, min_size=least, max_size=3, **options),
    )


def around(pattern, *parts):
    return st.builds(pattern.format, *parts)


@st.composite
def damaged(draw, texts, wrapper):
    """The text, perhaps wrapped, and now and then with one character added, lost or changed."""
    text = draw(st.sampled_from(["{}", wrapper])).format(draw(texts))
    if draw(st.integers(0, 3)):
        return text
    at = draw(st.integers(0, len(text)))
    new = draw(st.sampled_from(["", *" \n,?p0_٣\"'\\<>[]{}():=i"]))
    return text[:at] + new + text[at + draw(st.integers(0, 1)) :]


parts = st.sampled_from(["", "", "", ":(1)2", ":(2)2", ":(4)2", ":(2)3", ":(0)2", ":(01)4"])
axes = around('"{}"{}', st.sampled_from(["x", "y", "y", "数", "one", "z"]), parts)
shardings = around("[{}]", listed(around("{{{}}}", listed(axes))))


@st.composite
def rules(draw):
    dims = st.sampled_from(["i", "j", "k", "i", "j", "k", "ij", "jk", "l"])
    tensors = listed(around("[{}]", listed(dims, unique=True)), 1)
    sides = f"({draw(tensors)})->({draw(tensors)})"
    names = draw(st.permutations(sorted({*sides} & {*"ijkl"})))
    names = draw(st.sampled_from([names] * 5 + [names[1:], [*names, "i"]]))
    sizes = (f"{name}={draw(st.sampled_from([2, 4, 8, 1, 0, 10**18]))}" for name in names)
    kinds = st.sampled_from(["reduction", "permutation", "need_replication", "blocked_propagation"])
    groups = st.lists(around(" {}={{{}}}", kinds, listed(st.sampled_from("ijk"), 1)), max_size=2)
    return f"{sides} {{{', '.join(sizes)}}}{''.join(draw(groups))}"


def outcome(read, *arguments):
    try:
        value = read(*arguments)
    except sv.InputError as error:
        return str(error)
    return [getattr(value, field.name) for field in fields(value)]


@many
@given(damaged(shardings, "#sdy.sharding<@mesh, {}>"))
def test_a_sharding(text):
    ours = outcome(shardy.parse_sharding, text, MESH, 2)
    assert ours == outcome(shardy.sharding_by_grammar, text, MESH, 2)


@many
@given(damaged(rules(), "#sdy.op_sharding_rule<{}>"))
def test_a_rule(text):
    assert outcome(shardy.parse_rule, text) == outcome(shardy.rule_by_grammar, text)


@pytest.mark.parametrize("dims", [64, 65, 30_000])
def test_limits(dims):
    text = f"[{', '.join(['{}'] * dims)}]"
    ours = outcome(shardy.parse_sharding, text, MESH, None)
    assert ours == outcome(shardy.sharding_by_grammar, text, MESH, None)


@pytest.mark.parametrize("case", [MATMUL, TRIMMING])
@pytest.mark.parametrize("space", [" ", ""])
def test_common_text_needs_no_grammar(case, space):
    assert str(printed.printed_rule(case["rule"].replace(" ", space))) == case["rule"]
    mesh = sv.axes.as_mesh(case["mesh"])
    for text in case["operands"] + case["results"]:
        assert str(printed.printed_sharding(text.replace(" ", space), mesh)) == text
