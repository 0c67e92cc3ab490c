"""Compiling CPU kernels with numba."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile on first call, release the GIL, and cache on disk. Options go to `numba.njit`.

    Never pass `parallel=True`: numba's own thread pool does not survive the fork that makes ranks.
    """
    if function is None:
        return partial(kernel, **options)
    compile_ = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return compile_(cache=True)
    except RuntimeError:  # neither the install nor the user's cache folder can be written
        return compile_()
