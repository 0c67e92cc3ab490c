"""The groups of a compiled collective, from any of XLA's three notations."""

import math
import re

import numpy as np

from shardviz.axes.model.mesh import Mesh, all_axes, axis_of, index_on
from shardviz.axes.model.subaxes import ways, without
from shardviz.errors import ShardvizError
from shardviz.programs.shardy.internals import version_advice

_LISTED = re.compile(r"\{(\{[\d,{}]*\})?\}")
_COUNTED = re.compile(r"\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
_BY_AXES = re.compile(r"mesh\[([^\]]*)\](?:, device_ids=\((\S+)\))? \{([^}]*)\}")


def integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def groups_of(instruction: str) -> np.ndarray:
    """A row of ranks for each group, padded with -1.

    >>> groups_of("replica_groups=[2,2]<=[2,2]T(1,0)").tolist()
    [[0, 2], [1, 3]]
    """
    text = re.split(r"replica_groups=|source_target_pairs=", instruction)[-1]
    if match := _LISTED.match(text):
        return _padded([integers(row) for row in re.findall(r"\{[\d,]+\}", match[0])])
    if match := _COUNTED.match(text):
        return _ranks(match[2]).reshape(integers(match[1]))
    if match := _BY_AXES.match(text):
        return _along(*match.groups())
    raise ShardvizError(f"Cannot read XLA's groups {text[:80]!r}. {version_advice()}")


def _padded(rows: list[list[int]]) -> np.ndarray:
    groups = np.full((len(rows), max(map(len, rows), default=0)), -1)
    for group, row in zip(groups, rows, strict=True):
        group[: len(row)] = row
    return groups


def _ranks(text: str) -> np.ndarray:
    """A list of ranks, or `[shape]T(order)`: all of them in that shape, transposed."""
    if not text.startswith("["):
        return np.array(integers(text))
    shape, _, order = map(integers, text.partition("T"))
    ranks = np.arange(math.prod(shape)).reshape(shape)
    return (ranks.transpose(order) if order else ranks).ravel()


def _along(sizes: str, order: str | None, chosen: str) -> np.ndarray:
    shape = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", sizes)}
    mesh = Mesh(shape, device_ids=_ranks(order).tolist() if order else None)
    axes = [
        axis_of(mesh, name, (int(pre_size), int(size)) if size else None)
        for name, pre_size, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", chosen)
    ]
    group = index_on(mesh, without(all_axes(mesh), axes))
    return np.argsort(group, kind="stable").reshape(-1, ways(axes))
