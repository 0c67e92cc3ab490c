"""The collectives of a program as torch's own CommDebugMode counts them."""

from collections import Counter

from shardviz.runtime.cluster import kept_cluster

TORCH_NAMES = {
    "all_reduce": "all_reduce",
    "allreduce_": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "scatter_": "scatter",
    "broadcast_": "broadcast",
}


def counted_by_torch(fn, *args):
    def count():
        from torch.distributed.tensor.debug import CommDebugMode

        with CommDebugMode() as mode:
            fn(*args)
        return {op.__name__: times for op, times in mode.get_comm_counts().items()}

    with kept_cluster(4) as cluster:
        counts = Counter()
        for name, times in cluster.run(count)[0].items():
            counts[TORCH_NAMES[name]] += times
    return counts


def kinds(report):
    return Counter([*report.collectives["kind"], *report.setup["kind"]])
