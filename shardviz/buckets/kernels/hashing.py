"""One quick hash of int64 values, which picks held-out rows and spreads ids."""

import torch

MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, and within an int64
HELD_OUT_SHARE = 0.3

# A row's *fold* is two bits: whether it is held out of fitting, and whether it is among the latest.
HELD_OUT_BIT, LATEST_BIT, FOLDS = 1, 2, 4


def scramble(value: torch.Tensor) -> torch.Tensor:
    """Products wrap, and the high bits are the best mixed."""
    value = (value + 1) * MULTIPLIERS[0]
    return (value ^ (value >> 32)) * MULTIPLIERS[1]


# By the row's number, so that the same rows are held out on any number of ranks.
HELD_OUT_BELOW = -(2**63) + int(HELD_OUT_SHARE * 2**64)
