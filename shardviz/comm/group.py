"""The ranks that take part in a collective."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_PADDING = -1


@dataclass(frozen=True)
class Group:
    """Ranks of the whole world, in the group's own order. Evenly spaced ones become a range.

    >>> Group([0, 8, 16, 24], "dp").members, Group([0, 1, 4]).members
    (range(0, 32, 8), (0, 1, 4))
    """

    members: Sequence[int]
    name: str = ""  # tells apart two groups of the same ranks
    is_pair: bool = False  # a sender and its receiver

    def __post_init__(self) -> None:
        object.__setattr__(self, "members", _compact(tuple(self.members)))

    @classmethod
    def pair(cls, sender: int, receiver: int, name: str = "") -> Self:
        return cls((sender, receiver), name, is_pair=True)

    @property
    def size(self) -> int:
        return len(self.members)


def _compact(members: tuple[int, ...]) -> Sequence[int]:
    if len(members) < 2 or not (step := members[1] - members[0]):
        return members
    spaced = range(members[0], members[0] + step * len(members), step)
    return spaced if tuple(spaced) == members else members


@dataclass(frozen=True)
class Groups:
    """The groups that make one collective side by side, as those along a mesh axis do.

    They take four bytes a member, and records share them, so a large mesh costs little.

    >>> groups = Groups.from_rows(np.array([[0, 2, 4], [1, 3, -1]]))
    >>> [list(group.members) for group in groups]
    [[0, 2, 4], [1, 3]]
    """

    _table: bytes = b""
    width: int = 0  # the size of the largest

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """From a row of ranks for each group, padded with -1."""
        return cls(rows.astype(np.int32).tobytes(), rows.shape[1]) if rows.size else cls()

    @classmethod
    def of(cls, members: Iterable[Sequence[int]]) -> Self:
        """From the members of each group."""
        groups = list(members)
        rows = np.full((len(groups), max(map(len, groups), default=0)), _PADDING)
        for row, group in zip(rows, groups, strict=True):
            row[: len(group)] = group
        return cls.from_rows(rows)

    @property
    def rows(self) -> np.ndarray:
        """A row of ranks for each group, padded with -1. It is read-only."""
        return np.frombuffer(self._table, np.int32).reshape(len(self), self.width)

    def __len__(self) -> int:
        return len(self._table) // (4 * self.width) if self.width else 0

    def __iter__(self) -> Iterator[Group]:
        return (Group(row[row != _PADDING].tolist()) for row in self.rows)

    def __repr__(self) -> str:
        return f"<Groups: {len(self):,} of {self.width:,} ranks>"
