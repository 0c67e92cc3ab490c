"""The passes over ids on the CPU, in threads. `gpu_kernels` has the same four for CUDA tensors.

Outputs come from numpy, which asks for huge pages, so that filling them faults far less often.
"""

import numpy as np
import torch
from torch import Tensor

from shardviz.compute import in_threads, spans
from shardviz.splits import kernels


def _slices(count: int) -> list[slice]:
    return [slice(*span) for span in spans(count)]


def hashes(keys: Tensor, salt: int) -> Tensor:
    source = keys.numpy()
    result = np.empty_like(source)
    in_threads(lambda at: kernels.hash_all(source[at], salt, result[at]), _slices(len(keys)))
    return torch.from_numpy(result)


def top_bytes(keys: Tensor, salt: int, shift: int) -> tuple[Tensor, int, int]:
    """Each hash's top byte, and the least and greatest hash. There must be keys."""
    source, tops = keys.numpy(), np.empty(len(keys), np.uint8)
    ends = in_threads(
        lambda at: kernels.top_bytes(source[at], salt, shift, tops[at]), _slices(len(keys))
    )
    return torch.from_numpy(tops), min(end[0] for end in ends), max(end[1] for end in ends)


def settle(keys: Tensor, salt: int, shift: int, last: tuple[int, int], tops: Tensor) -> None:
    """Turn top bytes into labels in place, given the `last` hash of train and of val."""
    source, labels = keys.numpy(), tops.numpy()
    in_threads(
        lambda at: kernels.settle(source[at], salt, shift, *last, labels[at]), _slices(len(keys))
    )


def by_label(values: Tensor, labels: Tensor) -> list[Tensor]:
    """The values of each of the three labels, in their order."""
    source, marks, slices = values.numpy(), labels.numpy(), _slices(len(values))
    counts = in_threads(lambda at: kernels.count_labels(marks[at]), slices)
    bounds = np.cumsum([(0, 0, 0), *counts], axis=0)
    outputs = [np.empty(total, source.dtype) for total in bounds[-1]]

    def fill(part: int) -> None:
        places = zip(outputs, bounds[part], bounds[part + 1], strict=True)
        own = [output[start:stop] for output, start, stop in places]
        kernels.scatter(source[slices[part]], marks[slices[part]], *own)

    in_threads(fill, range(len(slices)))
    return [torch.from_numpy(output) for output in outputs]
