"""Tracing PyTorch: a large world in one process, and what recording costs on real ranks."""

import time

import shardviz as sv
from tests.benchmarks.harness import Figure, case, peak_memory, race


@case()
def computed_world(scale):
    from tests.programs.torch_models import large_step

    layers = round(32 * scale)
    sv.Cluster(1).close()  # the template, which every analysis shares
    start = time.perf_counter()
    report = sv.programs.trace(large_step, layers, world_size=256)
    seconds = time.perf_counter() - start
    with peak_memory() as peak:
        report.rerun()

    gathers = report.collectives["kind"] == "all_gather"
    assert gathers.sum() == 2 * layers + 1
    yield Figure(
        f"trace, {layers} layers with tensor parallelism and FSDP2 on 256 ranks",
        seconds,
        peak_bytes=peak.bytes,
        note=f"{len(report.ops):,} ops, {len(report.collectives):,} collectives; "
        "with AdamW's step, and a new process",
    )


@case()
def real_ranks(scale):
    from tests.programs import torch_models as models
    from tests.programs.torch_reference import counted_by_torch, kinds

    layers = round(10 * scale)

    def step():
        model = models.parallel(models.Transformer(layers=layers), "mixed")
        models.train(model, models.batch())

    yield race(
        f"trace, {layers} layers on 4 ranks",
        lambda: kinds(sv.programs.trace(step, ranks=4)),
        "CommDebugMode",
        lambda: counted_by_torch(step),
        equal=lambda ours, theirs: ours == theirs,
        repeats=3,
    )
