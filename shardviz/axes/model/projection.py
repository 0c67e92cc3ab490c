"""From a tensor's dims to its factors, and back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardviz.axes.model.rule import Dims
from shardviz.axes.model.subaxes import Axes, AxisRef, merged, ways


class Projection(NamedTuple):
    """One tensor's axes by factor. `overflow` holds the axes that found no place in a factor.

    As in Shardy, the factor after an overflow is empty, and those after that are left out: the
    tensor has no say on them.
    """

    axes: dict[int, Axes]
    overflow: dict[int, Axes]


def project(dims: Dims, sharded: Sequence[Axes], sizes: Sequence[int]) -> Projection:
    axes: dict[int, Axes] = {}
    overflow: dict[int, Axes] = {}
    for factors, rest in zip(dims, sharded, strict=True):
        for position, factor in enumerate(factors[:-1]):
            axes[factor], rest = _take(rest, sizes[factor])
            if rest and ways(axes[factor]) != sizes[factor]:
                overflow[factor], axes[factors[position + 1]] = rest, ()
                break
        else:
            axes[factors[-1]] = rest
    return Projection(axes, overflow)


def _take(axes: Axes, room: int) -> tuple[Axes, Axes]:
    """The front of the list that divides a factor of this size, and the rest."""
    taken: list[AxisRef] = []
    while axes and room != 1:
        axis, shared = axes[0], math.gcd(room, axes[0].size)
        if shared == axis.size:
            taken.append(axis)
            axes = axes[1:]
        elif shared > 1:
            border = axis.pre_size * shared
            taken.append(axis.between(axis.pre_size, border))
            axes = (axis.between(border, axis.end), *axes[1:])
        else:
            break
        room //= shared
    return tuple(taken), axes


def dims_from(dims: Dims, assignment: Sequence[Axes], sizes: Sequence[int]) -> tuple[Axes, ...]:
    """Each dim's axes when the factors have these."""
    return tuple(
        assignment[factors[0]] if len(factors) == 1 else _joined(factors, assignment, sizes)
        for factors in dims
    )


def _joined(factors: Sequence[int], assignment: Sequence[Axes], sizes: Sequence[int]) -> Axes:
    return merged(a for factor in reached(factors, assignment, sizes) for a in assignment[factor])


def reached(factors: Sequence[int], assignment: Sequence[Axes], sizes: Sequence[int]) -> list[int]:
    """The factors whose axes shard the dim: up to the first that is not fully sharded."""
    found = []
    for factor in factors:
        found.append(factor)
        if ways(assignment[factor]) < sizes[factor]:
            break
    return found
