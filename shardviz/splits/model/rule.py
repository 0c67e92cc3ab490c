"""The three methods: which hashes go to which split."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from shardviz.checks import is_whole
from shardviz.errors import InputError, unknown

SPLITS = ("train", "val", "test")
METHODS = ("gigl", "sorted", "stable")
HASH_END = 2**63  # the 64-bit hash lies in [0, HASH_END)

HashFunction = Callable[[torch.Tensor], torch.Tensor]


class Thresholds(NamedTuple):
    """The least hash in val or test, and the least in test. None if no hash gets there."""

    val: int | None
    test: int | None

    def label(self, hashes: torch.Tensor) -> torch.Tensor:
        """Each hash's index into `SPLITS`."""
        labels = torch.zeros_like(hashes, dtype=torch.uint8)
        for threshold in self:
            if threshold is not None:
                labels += hashes >= threshold
        return labels

    def last_below(self, end: int) -> tuple[int, int]:
        """The greatest hash under each threshold, for kernels whose hashes lie in [0, end)."""
        val, test = (end - 1 if start is None else start - 1 for start in self)
        return val, test


@dataclass(frozen=True)
class SplitRule:
    """How to split. `val` and `test` are fractions that sum to at most 1."""

    method: str = "gigl"
    val: float = 0.1
    test: float = 0.1
    hash: HashFunction | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in METHODS:
            raise unknown("method", self.method, METHODS)
        for name in ("val", "test"):
            object.__setattr__(self, name, _fraction(name, getattr(self, name)))
        if self.val + self.test > 1 + 1e-12:
            raise InputError(
                f"val={self.val:g} and test={self.test:g} sum to {self.val + self.test:g}, which "
                "is more than all the nodes. Lower them to a sum of at most 1."
            )
        if not is_whole(self.seed) or not -HASH_END <= self.seed < 2 * HASH_END:
            raise InputError(f"seed={self.seed!r} will not do: pass a whole number of 64 bits.")
        object.__setattr__(self, "seed", int(self.seed))
        if self.hash is not None and not callable(self.hash):
            raise InputError(
                f"hash={self.hash!r} cannot be called. Pass a function from a tensor of ids to a "
                "tensor of integers, or leave it out."
            )
        if self.hash is not None and self.method == "stable":
            raise InputError(
                "The method 'stable' has a fixed hash, so that its splits never change. "
                "Leave hash= out and vary seed=, or use method='gigl'."
            )

    @property
    def fractions(self) -> tuple[float, float, float]:
        return max(0.0, 1 - self.test - self.val), self.val, self.test

    @property
    def ignores_seed(self) -> bool:
        return self.seed != 0 and self.method != "stable"

    def float_labels(self, hashes: torch.Tensor, least: int, greatest: int) -> torch.Tensor:
        """The "gigl" rule in float32, which also serves hashes that go negative."""
        # A tensor as divisor: for a plain number, CUDA multiplies by the reciprocal.
        divisor = torch.tensor([greatest], device=hashes.device).float()
        position = (hashes - least).float() / divisor
        return (position >= 1 - self.test - self.val).byte() + (position >= 1 - self.test)

    def global_thresholds(self, least: int, greatest: int) -> Thresholds:
        """The integers at which `float_labels` changes, for hashes that are never negative.

        >>> SplitRule(val=0.25, test=0.25).global_thresholds(0, 6)
        Thresholds(val=3, test=5)
        """
        starts = (1 - self.test - self.val, 1 - self.test)
        return Thresholds(*(_first_to_reach(start, least, greatest) for start in starts))

    def stable_thresholds(self) -> Thresholds:
        starts = (int((1 - self.test - self.val) * HASH_END), int((1 - self.test) * HASH_END))
        return Thresholds(*(max(0, start) if start < HASH_END else None for start in starts))


def _fraction(name: str, value: Any) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and (value > 1 or (is_whole(value) and value == 1)):
        raise InputError(
            f"{name}={value!r} is a count, and no rank can promise one, since each decides alone "
            f"and sees only its own nodes. Pass a fraction, such as {name}=0.1."
        )
    if not is_number or not 0 <= value <= 1:
        raise InputError(f"{name}={value!r} is not a fraction. Pass a number from 0 to 1.")
    return float(value)


@lru_cache(maxsize=256)
def _first_to_reach(start: float, least: int, greatest: int) -> int | None:
    """Bisect for the least hash whose float32 position is at least `start`."""
    if greatest == 0:  # every position is 0 / 0, which reaches nothing
        return None
    divisor, goal = np.float32(np.int64(greatest)), np.float32(start)
    low, high = least, greatest + 1
    while low < high:
        middle = (low + high) // 2
        # Through int64: a Python int would be rounded twice, first to float64.
        if np.float32(np.int64(middle - least)) / divisor >= goal:
            high = middle
        else:
            low = middle + 1
    return low if low <= greatest else None
