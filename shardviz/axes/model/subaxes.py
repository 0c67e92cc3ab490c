"""Mesh axes and sub-axes, and the algebra of lists of them. Lists are ordered major first."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple


class AxisRef(NamedTuple):
    """A mesh axis of size `whole`, or the middle of its view as [pre_size, size, the rest].

    >>> print(AxisRef("y", 1, 8, 8), AxisRef("y", 2, 4, 8))
    "y" "y":(2)4
    """

    name: str
    pre_size: int
    size: int
    whole: int

    @property
    def end(self) -> int:
        """The pre-size of the sub-axis that would follow this one."""
        return self.pre_size * self.size

    def between(self, start: int, end: int) -> "AxisRef":
        """The sub-axis of the same axis that covers [start, end)."""
        return AxisRef(self.name, start, end // start, self.whole)

    def __repr__(self) -> str:
        part = "" if self.size == self.whole else f":({self.pre_size}){self.size}"
        return quoted(self.name) + part


Axes = tuple[AxisRef, ...]


def quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


@lru_cache(maxsize=4096)
def axes_text(axes: Axes) -> str:
    return "{" + ", ".join(map(str, axes)) + "}"


def ways(axes: Iterable[AxisRef]) -> int:
    """Into how many parts the axes split a dim."""
    total = 1
    for axis in axes:
        total *= axis.size
    return total


def overlap(a: AxisRef, b: AxisRef) -> bool:
    # An axis of size 1 has an empty range, yet may be used only once.
    return a.name == b.name and (a == b or (a.pre_size < b.end and b.pre_size < a.end))


def coexist(a: AxisRef, b: AxisRef) -> bool:
    """Whether one view of the axis holds both sub-axes."""
    if a.name != b.name:
        return True
    first, second, third, fourth = sorted((a.pre_size, a.end, b.pre_size, b.end))
    return second % first == 0 and third % second == 0 and fourth % third == 0


def clash(a: AxisRef, b: AxisRef) -> bool:
    return a.name == b.name and (overlap(a, b) or not coexist(a, b))


def any_clash(axes: Iterable[AxisRef], others: Axes) -> bool:
    return any(clash(axis, other) for axis in axes for other in others)


def contains(outer: AxisRef, inner: AxisRef) -> bool:
    return (
        outer.name == inner.name
        and inner.pre_size % outer.pre_size == 0
        and outer.end % inner.end == 0
    )


def lies_in(subaxis: AxisRef, axes: Iterable[AxisRef]) -> bool:
    """Whether the axes of a list, taken together, hold all of this one."""
    return any(contains(axis, subaxis) for axis in merged(sorted(axes)))


def is_prefix(axes: Axes, of: Axes) -> bool:
    """Whether `axes` begins `of`; its last sub-axis may be the major part of the one there."""
    if not axes:
        return True
    last = len(axes) - 1
    if last >= len(of) or axes[:last] != of[:last]:
        return False
    a, b = axes[last], of[last]
    return a.name == b.name and a.pre_size == b.pre_size and a.size <= b.size


def merged(axes: Iterable[AxisRef]) -> Axes:
    """Join each sub-axis to its neighbour when it begins where that one ends."""
    joined: list[AxisRef] = []
    for axis in axes:
        if joined and joined[-1].name == axis.name and joined[-1].end == axis.pre_size:
            joined[-1] = axis.between(joined[-1].pre_size, axis.end)
        else:
            joined.append(axis)
    return tuple(joined)


def trimmed(axes: Axes, against: Axes) -> Axes:
    """The longest start of `axes` that can be used beside `against`."""
    for position, axis in enumerate(axes):
        part = axis
        for other in against:
            if not clash(part, other):
                continue
            if not coexist(part, other) or part.pre_size >= other.pre_size:
                return axes[:position]
            part = part.between(part.pre_size, other.pre_size)
        if part is not axis:
            return (*axes[:position], part)
    return axes


def after(axes: Axes, prefix: Axes) -> Axes | None:
    """What follows `prefix` in `axes`, or None if `axes` does not refine it."""
    if not prefix:
        return axes
    if not is_prefix(prefix, axes):
        return None
    ours, theirs, rest = prefix[-1], axes[len(prefix) - 1], axes[len(prefix) :]
    if ours == theirs:
        return rest
    return (theirs.between(ours.end, theirs.end), *rest) if contains(theirs, ours) else None


def common_prefix(a: Axes, b: Axes) -> Axes:
    """The longest list that both refine."""
    for position, (ours, theirs) in enumerate(zip(a, b, strict=False)):
        if ours != theirs:
            small, large = sorted((ours, theirs), key=lambda axis: axis.size)
            shared = small.pre_size == large.pre_size and contains(large, small)
            return (*a[:position], small) if shared else a[:position]
    return a[: len(b)]


def without(axes: Iterable[AxisRef], removed: Iterable[AxisRef]) -> Axes:
    """What is left of `axes` once `removed`, which can coexist with them, is taken out."""
    left = list(axes)
    for other in removed:
        left = [part for axis in left for part in _outside(axis, other)]
    return tuple(left)


def _outside(axis: AxisRef, other: AxisRef) -> list[AxisRef]:
    if not overlap(axis, other):
        return [axis]
    spans = ((axis.pre_size, other.pre_size), (other.end, axis.end))
    return [axis.between(start, end) for start, end in spans if start < end]
