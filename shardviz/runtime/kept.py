"""The local cluster that `ranks=<int>` uses. Only the latest is kept."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from shardviz.runtime.cluster import Cluster

_cluster: Cluster | None = None
_turn = threading.RLock()


@contextlib.contextmanager
def kept_cluster(size: int) -> Iterator[Cluster]:
    """The kept cluster, started or replaced if need be, and safe from other threads meanwhile."""
    global _cluster
    with _turn:
        if _cluster is None or _cluster.closed or _cluster.size != size:
            if _cluster is not None:
                _retire(_cluster, size)
            _cluster = Cluster(size)
        yield _cluster


def _retire(cluster: Cluster, size: int) -> None:
    if cluster._has_variables and not cluster.closed:
        print(
            f"shardviz: {size} ranks replace the {cluster.size} that were kept, so their state is "
            "gone. To keep variables, give %%ranks a Cluster of your own.",
            file=sys.stderr,
        )
    cluster.close()


def _forget() -> None:
    global _cluster, _turn
    _cluster, _turn = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
