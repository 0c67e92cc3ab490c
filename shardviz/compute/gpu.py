"""Choosing between a subject's CPU and GPU kernels."""

import os
import shutil
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any


def uses_triton(tensor: Any) -> bool:
    """Whether GPU kernels take this tensor. If they cannot run, it goes by way of the CPU."""
    return tensor.is_cuda and _triton_works()


@cache
def _triton_works() -> bool:
    if obstacle := triton_obstacle():
        warnings.warn(
            f"CUDA tensors go by way of the CPU, which is slower but gives the same results: "
            f"{obstacle}",
            stacklevel=1,  # it is the machine's, and no line's
        )
    return not obstacle


def triton_obstacle() -> str:
    """Why Triton cannot launch kernels on this machine, and the fix; empty if it can."""
    if find_spec("triton") is None:
        return "Triton is not installed. Install the version that your torch asks for."
    # Triton builds its launchers in C, and its cache may hold some of them but not all.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"Triton needs a C compiler, and {' or '.join(compilers)} is not on PATH. "
            "Install gcc, or name another in CC."
        )
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # whatever its build or the driver raises
        return (
            f"Triton cannot start ({type(error).__name__}: {str(error)[:200]}). It needs Python's "
            "headers (python3-dev) and NVIDIA's libcuda.so."
        )
    return ""
