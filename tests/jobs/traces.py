"""Generated GPU runs, as Kineto would trace them. Times are in µs."""

import gzip
import json

import numpy as np

START = 1_750_000_000_000_000
GEMM, TRANSFER, LOADING, ELEMENTS = 5000, 1000, 500, 10_000_000
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*, unsigned long, ncclWork*)"


def event(category, name, start, end, tid=1, **args):
    times = {"ts": int(start), "dur": int(end) - int(start)}
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, **times, "args": args}


def run(
    size,
    *,
    steps=4,
    tensor=1,
    slow=lambda rank, step: 0,
    loading=lambda rank, step: 0,
    jitter=0,
    skew=0,
    metadata=True,
    seed=0,
):
    """A trace for each rank. A step loads, multiplies, and reduces in pairs and then across them.

    `slow` adds to the product's time, and `loading` to the host's before it.
    """
    random = np.random.default_rng(seed)
    grid = np.arange(size).reshape(-1, tensor)
    layouts = {"TENSOR": grid, "DATA": grid.T} if tensor > 1 else {"default_pg": grid.T}
    clocks = START + random.integers(-skew, skew + 1, size)
    events, configs, now = [[] for _ in range(size)], [{} for _ in range(size)], np.zeros(size)

    def add(rank, category, name, start, end, **args):
        events[rank].append(event(category, name, start + clocks[rank], end + clocks[rank], **args))

    def launch(rank, op, kernel, start, end, stream, **args):
        ids = {"correlation": len(events[rank]) + 1}
        add(rank, "cpu_op", op, start - 20, start - 5)
        add(rank, "cuda_runtime", "cudaLaunchKernel", start - 15, start - 10, **ids)
        add(rank, "kernel", kernel, start, end, tid=stream, stream=stream, **ids, **args)

    for step in range(steps):
        began = now.copy()
        for rank in range(size):
            loaded = now[rank] + LOADING + loading(rank, step)
            add(rank, "python_function", "data.py(7): next_batch", now[rank] + 2, loaded - 30)
            now[rank] = loaded + GEMM + slow(rank, step) + random.integers(jitter + 1)
            launch(rank, "aten::mm", "sm90_gemm", loaded, now[rank], 7)
        for description, rows in layouts.items():
            for members in rows.tolist():
                name = "0" if tensor == 1 else f"{len(description)}{members[0]}"
                end = now[members].max() + TRANSFER
                config = {"pg_name": name, "pg_desc": description, "pg_size": len(members)}
                args = {
                    "Collective name": "allreduce",
                    "In msg nelems": ELEMENTS,
                    "Out msg nelems": ELEMENTS,
                    "Group size": len(members),
                    "dtype": "Float",
                    "Process Group Name": name,
                    "Process Group Description": description,
                    "Process Group Ranks": str(members[:30]),
                }
                for rank in members:
                    configs[rank][name] = {**config, "ranks": members}
                    stated = args if metadata else {}
                    launch(rank, "nccl:all_reduce", ALL_REDUCE, now[rank], end, 20, **stated)
                now[members] = end
        for rank in range(size):
            add(rank, "user_annotation", f"ProfilerStep#{step + 10}", began[rank], now[rank])
            add(rank, "python_function", "train.py(20): step", began[rank] + 1, now[rank] - 1)
    return [
        {
            "schemaVersion": 1,
            "distributedInfo": {"rank": rank, "world_size": size, "pg_config": [*own.values()]},
            "traceEvents": events[rank],
        }
        for rank, own in enumerate(configs)
    ]


def write(folder, traces, name="rank-{}.pt.trace.json"):
    folder.mkdir(parents=True, exist_ok=True)
    for at, trace in enumerate(traces):
        data = json.dumps(trace, indent=0 if len(traces) < 100 else None).encode()
        data = gzip.compress(data, 1) if name.endswith(".gz") else data
        (folder / name.format(at)).write_bytes(data)
    return folder


def write_run(folder, size, **options):
    return write(folder, run(size, **options))
