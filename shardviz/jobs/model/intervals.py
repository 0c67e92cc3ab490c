"""Sets of spans of time."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Intervals:
    """Spans that are sorted and apart.

    >>> busy = Intervals.of([0, 1, 6], [2, 3, 8])
    >>> busy.before([2, 7, 9]).tolist(), (busy - Intervals.of([1], [7])).total
    ([2.0, 4.0, 5.0], 2.0)
    """

    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, starts: Any, ends: Any) -> Self:
        """The union of any spans."""
        starts, ends = np.asarray(starts, float), np.asarray(ends, float)
        order = np.flatnonzero(ends > starts)
        order = order[np.argsort(starts[order], kind="stable")]
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        is_first = np.append(True, starts[1:] > reach[:-1])[: len(starts)]
        return cls(starts[is_first], reach[np.roll(is_first, -1)])

    @property
    def total(self) -> float:
        return float((self.ends - self.starts).sum())

    def before(self, times: Any) -> np.ndarray:
        """How much of the set lies before each time."""
        if not len(self.starts):
            return np.zeros(np.shape(times))
        sums = np.append(0, np.cumsum(self.ends - self.starts))
        edges = np.column_stack([self.starts, self.ends]).ravel()
        return np.interp(times, edges, np.repeat(sums, 2)[1:-1])

    def __or__(self, other: Self) -> Self:
        return self.of(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __invert__(self) -> Self:
        return self.of(np.append(-np.inf, self.ends), np.append(self.starts, np.inf))

    def __sub__(self, other: Self) -> Self:
        return ~(~self | other)
