"""What the subjects' CPU kernels share: compilation and threads."""

from shardviz.compute.jit import kernel
from shardviz.compute.threads import in_threads, spans

__all__ = ["in_threads", "kernel", "spans"]
