"""The model as the JSON values of a saved report, and back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardviz.axes.model.mesh import Mesh
from shardviz.axes.model.problem import Problem
from shardviz.axes.model.rule import Shape
from shardviz.axes.model.shapes import as_dtype, as_shape
from shardviz.axes.model.sharding import Sharding
from shardviz.axes.model.subaxes import Axes, Axis
from shardviz.axes.notation.forms import as_rule, sharding_for
from shardviz.axes.steps import Candidate, Choice, Step, Trim

Facts = Mapping[str, Any]
Placed = tuple[Shape, Sharding, str]  # A tensor's shape, sharding and dtype.


def tensor_facts(shape: Shape, sharding: Sharding, dtype: str) -> Facts:
    return {
        "shape": shape,
        "dtype": dtype,
        "sharding": str(sharding),
        "notation": sharding._notation,
        "nested": sharding._nested,
        **_mesh_facts(sharding.mesh),
    }


def tensor_from(facts: Facts) -> Placed:
    shape = as_shape(facts["shape"])
    sharding = sharding_for(shape, facts["sharding"], _mesh_from(facts))
    marked = replace(sharding, _notation=facts["notation"], _nested=facts["nested"])
    return shape, marked, as_dtype(facts["dtype"])


def problem_facts(problem: Problem) -> Facts:
    tensors = map(tensor_facts, problem.shapes, problem.given, problem.dtypes)
    rule = {"rule": str(problem.rule), "op": problem.rule._op}
    return {**rule, **_mesh_facts(problem.mesh), "tensors": list(tensors)}


def problem_from(facts: Facts) -> Problem:
    shapes, given, dtypes = zip(*map(tensor_from, facts["tensors"]), strict=True)
    rule = replace(as_rule(facts["rule"]), _op=facts["op"], _shapes=shapes)
    return Problem(rule, _mesh_from(facts), given, shapes, dtypes)


def choice_facts(choice: Choice) -> Facts:
    """A piece of an axis is saved as [name, pre-size, size, the whole axis's size]."""
    steps = [
        {
            **step._asdict(),
            "candidates": [candidate._asdict() for candidate in step.candidates],
            "trims": [trim._asdict() for trim in step.trims],
        }
        for step in choice.steps
    ]
    return {"assignment": choice.assignment, "steps": steps, "complete": choice.complete}


def choice_from(facts: Facts) -> Choice:
    steps = tuple(
        Step(**_with_axes(step))._replace(
            candidates=tuple(Candidate(**_with_axes(one)) for one in step["candidates"]),
            trims=tuple(Trim(**_with_axes(one)) for one in step["trims"]),
        )
        for step in facts["steps"]
    )
    return Choice(tuple(map(_axes_from, facts["assignment"])), steps, facts["complete"])


def _with_axes(record: Facts) -> dict[str, Any]:
    return {**record, **{key: _axes_from(record[key]) for key in ("axes", "kept") if key in record}}


def _axes_from(pieces: list[list[Any]]) -> Axes:
    return tuple(Axis(*piece) for piece in pieces)


def _mesh_facts(mesh: Mesh) -> Facts:
    return {"mesh": list(mesh.shape.items()), "device_ids": mesh.device_ids}


def _mesh_from(facts: Facts) -> Mesh:
    return Mesh(dict(facts["mesh"]), device_ids=facts["device_ids"])
