"""Triton's JIT with no GPU: a launch specializes and compiles its kernel for an H100, and ends.

The interpreter runs any Python, and so passes much that the compiler refuses. And the JIT makes
constants of integers that are 1, which a kernel compiled from a signature never meets.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.references import require


@contextmanager
def compiled_kernels():
    """Gives the names of the kernels compiled inside it. Their outputs are left unwritten."""
    triton = require("triton")
    jit, names = require("triton.runtime.jit"), set()
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    h100 = SimpleNamespace(
        get_current_device=lambda: "h100",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    run = jit.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        assert run(kernel, *args, warmup=True, **options).asm["cubin"]
        names.add(kernel.__name__)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "driver", SimpleNamespace(active=h100))
        patch.setattr(jit.JITFunction, "run", compile_only)
        yield names
