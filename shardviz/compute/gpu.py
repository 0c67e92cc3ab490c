"""Choosing between a subject's CPU and GPU kernels."""

from functools import cache
from importlib.util import find_spec
from typing import Any


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def uses_triton(tensor: Any) -> bool:
    """Whether GPU kernels take this tensor. Without Triton, CUDA tensors go by way of the CPU."""
    return tensor.is_cuda and _has_triton()
