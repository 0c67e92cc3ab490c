"""What the subjects' kernels share: compilation, threads and the choice of device."""

from shardviz.compute.gpu import uses_triton
from shardviz.compute.jit import kernel
from shardviz.compute.threads import in_threads, spans

__all__ = ["in_threads", "kernel", "spans", "uses_triton"]
