"""A jagged batch, checked and in the layout's order of features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shardviz.buckets import kernels
from shardviz.buckets.ids import id_tensor
from shardviz.checks import whole
from shardviz.errors import InputError, unknown

# One feature of a batch: the ids in each sample (None for exactly one), and the ids.
Feature = tuple[torch.Tensor | None, torch.Tensor]
_PIECES = 32  # a large batch is cut into about this many, to share among threads
_LEAST_PIECE = 1024


class Jagged(NamedTuple):
    """Invariant: `lengths` add up to `ids`, and `batch_sizes` (one a feature) to `lengths`.

    The batch is cut into pieces, each of whole samples of one feature.
    """

    lengths: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None
    batch_sizes: list[int]
    sample_cuts: np.ndarray
    id_cuts: np.ndarray
    piece_features: np.ndarray

    @property
    def id_offsets(self) -> np.ndarray:
        """Where each feature's ids start, and then their number."""
        features = np.arange(len(self.batch_sizes) + 1)
        return self.id_cuts[np.searchsorted(self.piece_features, features)]

    def by_feature(self) -> list[Feature]:
        ids = self.ids.split(np.diff(self.id_offsets).tolist())
        return list(zip(self.lengths.split(self.batch_sizes), ids, strict=True))


def is_keyed(batch: Any) -> bool:
    """Whether this is a `KeyedJaggedTensor`, without importing TorchRec."""
    return hasattr(batch, "stride_per_key")


def from_keyed(batch: Any, features: Sequence[str]) -> Jagged:
    keys = list(batch.keys())
    check_keys(keys, features)
    if keys != list(features):
        batch = batch.permute([keys.index(feature) for feature in features])
    return from_parts(
        batch.lengths(), batch.values(), features, batch.weights_or_none(), batch.stride_per_key()
    )


def check_keys(keys: Sequence[str], features: Sequence[str]) -> None:
    for key in sorted(set(keys) - set(features)):
        raise InputError(
            f"The batch has the feature {key!r}, but no table has. Add a table for it, or name it "
            "in a table's features=, so that its ids are not dropped."
        )
    for feature in sorted(set(features) - set(keys)):
        raise InputError(f"The batch lacks a table's feature. {unknown('key', feature, keys)}")


def from_parts(
    lengths: Any,
    ids: Any,
    features: Sequence[str],
    weights: Any = None,
    batch_sizes: Sequence[int] | None = None,
) -> Jagged:
    ids = id_tensor(ids, "ids", keep_int32=True)[0]
    if ids.device.type not in ("cpu", "cuda"):
        raise InputError(f"No kernel takes ids on {ids.device}. Move them to the CPU or CUDA.")
    lengths = id_tensor(lengths, "lengths", keep_int32=True)[0].to(ids.device)
    sizes = _batch_sizes(batch_sizes, len(lengths), len(features))
    sample_cuts, piece_features = _pieces(sizes)
    id_cuts = _id_cuts(lengths, sample_cuts, len(ids))
    return Jagged(lengths, ids, _weights(weights, ids), sizes, sample_cuts, id_cuts, piece_features)


def _batch_sizes(given: Sequence[int] | None, samples: int, features: int) -> list[int]:
    if given is None:
        if samples % features:
            raise InputError(
                f"There are {samples} lengths for {features} features, and {samples} % {features} "
                f"= {samples % features}. Give every feature a length for each sample, or pass "
                "batch_sizes=."
            )
        return [samples // features] * features
    sizes = [whole("A batch size", size, 0, samples) for size in np.ravel(given).tolist()]
    if len(sizes) != features or sum(sizes) != samples:
        raise InputError(
            f"batch_sizes has {len(sizes)} entries that add up to {sum(sizes)}, but there are "
            f"{features} features and {samples} lengths. Give each feature's number of samples."
        )
    return sizes


def _pieces(batch_sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    ends = np.cumsum(batch_sizes)
    step = max(_LEAST_PIECE, int(ends[-1]) // _PIECES)
    cuts = np.union1d(np.arange(0, ends[-1] + 1, step), ends)
    return cuts, np.searchsorted(ends, cuts[:-1], side="right")


def _id_cuts(lengths: torch.Tensor, sample_cuts: np.ndarray, ids: int) -> np.ndarray:
    totals = np.zeros(len(sample_cuts), np.int64)
    if lengths.is_cpu:
        values = kernels.readonly(lengths.numpy())
        least, most = kernels.add_lengths(values, sample_cuts, totals[1:])
    else:
        least, most = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
        ends = torch.from_numpy(sample_cuts[1:] - 1).to(lengths.device)
        totals[1:] = np.diff(lengths.cumsum(0)[ends].cpu().numpy(), prepend=0)
    if least < 0:
        raise InputError(f"A length is {least}. Lengths count ids, so none can be negative.")
    # Kernels trust the lengths, so a sum that is right only by overflowing must not pass.
    if totals.sum() != ids or most > ids:
        raise InputError(
            f"The lengths add up to {float(lengths.sum(dtype=torch.float64)):.0f}, but there are "
            f"{ids} ids. Give each sample's number of ids (lengths, not offsets)."
        )
    return totals.cumsum()


def _weights(weights: Any, ids: torch.Tensor) -> torch.Tensor | None:
    if weights is None:
        return None
    try:
        tensor = torch.as_tensor(weights, device=ids.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"weights must be numbers, one for each id ({error}).") from None
    if tensor.shape[:1] != ids.shape:
        raise InputError(
            f"weights has the shape {tuple(tensor.shape)}, but there are {len(ids)} ids. "
            "Give one weight for each id."
        )
    return tensor
