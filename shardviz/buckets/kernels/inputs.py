"""What the kernels read: routes and a jagged batch, as plain arrays."""

from typing import NamedTuple

import numpy as np
import torch

# The places in `Route.numbers`.
ROWS, LIMIT, SIZE, BUCKETS, WORLD, WRAPS, KEEPS_IDS, FITTED = range(8)

# One feature of a batch: the ids in each sample (None for exactly one), and the ids.
Feature = tuple[torch.Tensor | None, torch.Tensor]


class RouteArrays(NamedTuple):
    """Every feature's route, in arrays that one kernel call can take."""

    numbers: np.ndarray  # [feature, Route.numbers]
    starts: np.ndarray  # [feature, rank]
    owners: np.ndarray  # each feature's, end to end
    owner_offsets: np.ndarray

    @property
    def world_size(self) -> int:
        return self.starts.shape[1] - 1


class Jagged(NamedTuple):
    """Invariant: `lengths` add up to `ids`, and `batch_sizes` (one a feature) to `lengths`.

    The batch is split into segments, each of whole samples of one feature.
    """

    lengths: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None
    batch_sizes: list[int]
    sample_edges: np.ndarray
    id_edges: np.ndarray
    segment_features: np.ndarray

    @property
    def id_offsets(self) -> np.ndarray:
        """Where each feature's ids start, and then their number."""
        features = np.arange(len(self.batch_sizes) + 1)
        return self.id_edges[np.searchsorted(self.segment_features, features)]

    def by_feature(self) -> list[Feature]:
        ids = self.ids.split(np.diff(self.id_offsets).tolist())
        return list(zip(self.lengths.split(self.batch_sizes), ids, strict=True))
