"""How soon views answer, and how large they are."""

import subprocess
import sys
from itertools import cycle

import ipywidgets
import numpy as np

import shardviz as sv
from shardviz.display import Choice, Entry
from tests.benchmarks.harness import Figure, best_time, case


def reports(ranks, tables=3, nodes=2000):
    side = int(ranks**0.5)
    plan = sv.axes.resolve(
        sv.axes.einsum("bhsd,bhtd->bhst", (64, 64, 512, 64), (64, 64, 512, 64)),
        mesh={"x": side, "y": side},
        operands=[("x", "y", None, None), ("y", None, "x", None)],
        results=[("x", None, "y", None)],
    )
    random = np.random.default_rng(0)
    log = {f"table_{index}": random.zipf(1.2, 10_000) % 10**6 for index in range(tables)}
    configs = [sv.buckets.Table(name, rows=10**6) for name in log]
    loads = sv.buckets.analyze(log, configs, ranks=4, world_size=ranks, batch_size=16)
    edges, labels = sv.datasets.community_graph(nodes)
    splits = sv.splits.analyze(edges, labels=labels, method="sorted", ranks=4, world_size=ranks)
    return {"axes": plan, "buckets": loads, "splits": splits}


def movers(board):
    """For each control that needs no ranks, a function that gives it another value."""
    for field in [board._selector, *board._panes[0].fields.values()]:
        control = field.control
        if control.reruns or isinstance(control, Entry):
            continue
        if isinstance(control, Choice):
            values = list(control.options.values())
        else:
            values = range(control.least, control.most + 1)
        if len(values) > 1:
            turns = cycle([*values[1:], values[0]])
            yield control.name, lambda f=field, t=turns: setattr(f.input, "value", next(t))


@case(scales=False)
def redraw(scale):
    for subject, report in reports(64).items():
        board = report.widget()
        times = {
            name: float(np.median([best_time(move, 1) for _ in range(9)]))
            for name, move in movers(board)
        }
        slowest = max(times, key=times.get)
        name = f"redraw the {subject} view, 64 ranks"
        yield Figure(name, times[slowest], under=0.1, note=f"slowest control: {slowest}")

    live = len(ipywidgets.widgets.widget._instances)
    for rank in range(200):
        board.rank = rank % 64
    grown = len(ipywidgets.widgets.widget._instances) - live
    yield Figure("live widgets added by 200 moves", grown, unit="widgets", under=1)


@case(scales=False)
def cards(scale):
    sizes = {
        subject: len(report._repr_html_().encode())
        for subject, report in reports(4096, tables=500, nodes=340_000).items()
    }
    largest = max(sizes, key=sizes.get)
    name = "largest card: 4,096 ranks, 500 tables, 1M edges"
    yield Figure(name, sizes[largest], unit="B", under=200_000, note=largest)


@case(scales=False)
def importing(scale):
    code = "import time; t = time.perf_counter(); import shardviz; print(time.perf_counter() - t)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    yield Figure("import shardviz", seconds, under=0.1)
