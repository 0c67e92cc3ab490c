"""Timing products, copies and collectives on running ranks, to fit hardware to them."""

import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from shardviz.comm.kinds import Kind
from shardviz.comm.routes import Spread

_REPEATS = 5
_KINDS = (Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)


class RunningRanks(Protocol):
    """What is needed of a `Cluster`."""

    @property
    def size(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def backend(self) -> str: ...
    def run(self, fn: Callable[..., Any], /, *args: Any) -> list[Any]: ...


@dataclass(frozen=True)
class Timing:
    """One kind of collective in one group, timed at several sizes."""

    kind: str
    spread: Spread
    tile_bytes: Sequence[float]
    seconds: Sequence[float]

    @property
    def ranks_per_host(self) -> int:
        return -(-self.spread.size // self.spread.hosts)

    def line(self) -> tuple[float, float]:
        """The latency, and the seconds a byte, of the line through the smallest and the largest.

        >>> Timing("send", Spread(2, 1, 2), [0, 8, 1000], [2.0, 3.0, 502.0]).line()
        (2.0, 0.5)
        """
        first, last = int(np.argmin(self.tile_bytes)), int(np.argmax(self.tile_bytes))
        # A first call is often slow, and no size is truly quicker than the smallest.
        quickest, largest = min(self.seconds), self.tile_bytes[last]
        slope = (self.seconds[last] - quickest) / (largest - self.tile_bytes[first])
        slope = max(slope, self.seconds[last] / largest / 100)  # noise may hide the bytes
        return max(quickest - slope * self.tile_bytes[first], 0.0), slope


def measure(cluster: RunningRanks, peak_flops: float) -> tuple[dict[str, Any], list[Timing]]:
    """The fields of `Hardware` that describe a device, and the timings of collectives."""
    results = cluster.run(_measure_rank, cluster.device.startswith("cuda"))
    rates = {name: statistics.median(one[name] for one, _ in results) for name in results[0][0]}
    product, attention = rates.pop("product"), rates.pop("attention")
    if cluster.device.startswith("cuda"):
        peak = max(peak_flops, product, attention)
        rates |= {"flops": peak, "float32_flops": rates["float32_flops"] * peak / product}
    else:  # a CPU states no peak, and its collectives take the cores that compute needs
        peak = max(product, attention)
        rates |= dict.fromkeys(("flops", "float32_flops", "float8_flops"), peak)
        rates |= {"overlaps": False, "sharp_speedup": 1.0}
    shares = {"product_efficiency": product / peak, "attention_efficiency": attention / peak}
    return rates | shares | {"memory_efficiency": 1.0}, results[0][1]


def _measure_rank(is_gpu: bool) -> tuple[dict[str, float], list[Timing]]:
    import psutil
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")
    hosts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[0]]

    def seconds(work: Callable[[], Any], calls: int = 1, group: Any = None) -> float:
        """All ranks work at once, as in a job, and the slowest counts."""
        taken = []
        for _ in range(_REPEATS + 1):
            dist.barrier(group)
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if is_gpu:
                torch.cuda.synchronize()
            taken.append((time.perf_counter() - start) / calls)
        slowest = torch.tensor(taken[1:], device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        return slowest.median().item()

    # Sizes at which a device is busy, and which no cache holds.
    side, length, values = (8192, 8192, 2**28) if is_gpu else (512, 256, 2**21)
    dtype = torch.bfloat16 if is_gpu else torch.float32
    square = torch.randn(side, side, device=device, dtype=dtype)
    wide, long = square.float(), torch.ones(values, device=device)
    heads = torch.randn(1, 16, length, 128 if is_gpu else 64, device=device, dtype=dtype)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    rates = {
        "product": 2 * side**3 / seconds(lambda: square @ square, 2),
        "float32_flops": 2 * side**3 / seconds(lambda: wide @ wide),
        "attention": 2 * heads.numel() * length / seconds(lambda: attend(heads, heads, heads), 2),
        "memory_bandwidth": 2 * long.nbytes / seconds(lambda: long * 2, 4),
        "element_rate": values / seconds(lambda: long.view(-1, side) * wide[0], 4),
        "op_latency": seconds(long[:1].neg, 500),
        "memory_bytes": torch.cuda.get_device_properties(device).total_memory
        if is_gpu
        else psutil.virtual_memory().total / hosts.count(socket.gethostname()),
    }

    timings = []
    for members in dict.fromkeys([tuple(neighbours), tuple(range(len(hosts)))]):
        group = dist.new_group(members) if len(members) < len(hosts) else None
        if len(members) < 2 or dist.get_rank() not in members:
            continue
        counts = Counter(hosts[rank] for rank in members)
        spread = Spread(len(members), len(counts), min(counts.values()))
        for kind in _KINDS:
            pieces = [4, values // 2 // spread.size]
            calls = [_collective(kind, long, piece, spread.size, group) for piece in pieces]
            taken = [seconds(call, 2, group) for call, _ in calls]
            timings.append(Timing(kind, spread, [tile for _, tile in calls], taken))
        if group is not None:
            dist.destroy_process_group(group)
    return rates, timings


def _collective(
    kind: str, room: Any, piece: int, size: int, group: Any
) -> tuple[Callable[[], Any], int]:
    """A call on two halves of `room`, and the bytes of its tile."""
    import torch.distributed as dist

    whole, other = room[: piece * size].zero_(), room[-piece * size :]
    # The older names warn from torch 2.13 on.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    calls: dict[str, tuple[Any, ...]] = {
        Kind.ALL_REDUCE: (dist.all_reduce, whole),
        Kind.ALL_GATHER: (gather, other, whole[:piece]),
        Kind.REDUCE_SCATTER: (scatter, other[:piece], whole),
        Kind.ALL_TO_ALL: (dist.all_to_all_single, other, whole),
    }
    function, *tensors = calls[kind]
    return partial(function, *tensors, group=group), tensors[-1].nbytes
