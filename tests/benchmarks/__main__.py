"""Run the benchmarks, each in a new process, and print them as a Markdown table."""

import importlib
import json
import pkgutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

from shardviz.text import byte_size
from tests import benchmarks
from tests.benchmarks.harness import Figure

COLUMNS = ["case", "shardviz", "peer", "ratio", "target", "of copy speed", "peak memory", "growth"]


def find_cases(wanted, gpu_only):
    modules = {name.split(".")[0] for name in wanted}
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name.startswith("_") or (wanted and module.name not in modules):
            continue
        source = Path(module.module_finder.path, f"{module.name}.py")
        if gpu_only and "gpu=True" not in source.read_text():  # the rest may need JAX or Jupyter
            continue
        for name, value in vars(importlib.import_module(f"tests.benchmarks.{module.name}")).items():
            path = f"{module.name}.{name}"
            marks = getattr(value, "benchmark", None)
            is_wanted = not wanted or path in wanted or module.name in wanted
            if isinstance(marks, dict) and is_wanted and (marks["gpu"] or not gpu_only):
                yield path, value


def run_apart(path, scale):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "figures.json")
        command = ["-m", "tests.benchmarks", path, "--scale", str(scale), "--child", str(output)]
        subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
        return [Figure(**figure) for figure in json.loads(output.read_text())]


def written(value, unit):
    if unit == "B":
        return byte_size(value)
    if unit != "s":
        return f"{value:,.4g} {unit}"
    factor, name = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * factor:.3g} {name}"


def target(figure, judged):
    goals, met = [], True
    if figure.at_least is not None:
        goals.append(f"≥ {figure.at_least:.3g}×")
        met &= figure.peer_value >= figure.at_least * figure.value
    if figure.under is not None:
        goals.append(f"< {written(figure.under, figure.unit)}")
        met &= figure.value < figure.under
    verdict = "" if not (goals and judged) else ", met" if met else ", **missed**"
    return ", ".join(goals) + verdict


def growth(figure, tenth):
    """How much time and memory grew from a tenth of the size."""
    if tenth is None or tenth.value <= 0:
        return ""
    parts = [f"{figure.value / tenth.value:.1f}×"]
    if figure.peak_bytes and (tenth.peak_bytes or 0) > 1e6:
        parts.append(f"memory {figure.peak_bytes / tenth.peak_bytes:.1f}×")
    return ", ".join(parts)


def cells(figure, tenth, judged):
    raced = figure.peer_value is not None
    return [
        figure.name + (f" ({figure.note})" if figure.note else ""),
        written(figure.value, figure.unit),
        f"{figure.peer}: {written(figure.peer_value, figure.unit)}" if raced else "",
        f"{figure.peer_value / figure.value:.2f}×" if raced and figure.value else "",
        target(figure, judged),
        f"{figure.copy_seconds / figure.value:.0%}" if figure.copy_seconds else "",
        "" if figure.peak_bytes is None else byte_size(figure.peak_bytes),
        growth(figure, tenth),
    ]


def print_row(row):
    print(f"| {' | '.join(row)} |", flush=True)


def has_gpu():
    import torch

    return torch.cuda.is_available()


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--scale", type=float, help="Run at this share of the size only.")
@click.option("--gpu", is_flag=True, help="Run only the cases that need a GPU.")
@click.option("--child", type=Path, hidden=True)
def main(names, scale, gpu, child):
    cases = list(find_cases(names, gpu))
    if not cases:
        raise click.UsageError(f"No case is named {' or '.join(names)}.")
    if child:
        child.write_text(json.dumps([asdict(one) for one in cases[0][1](scale)], default=float))
        return
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    failed = []
    for path, function in cases:
        if function.benchmark["gpu"] and not has_gpu():
            print_row([path, "not run: no GPU", *[""] * (len(COLUMNS) - 2)])
            continue
        try:
            figures = run_apart(path, scale or 1)
            tenths = run_apart(path, 0.1) if function.benchmark["scales"] and not scale else []
        except subprocess.CalledProcessError:
            failed.append(path)
            continue
        for index, figure in enumerate(figures):
            tenth = tenths[index] if index < len(tenths) else None
            print_row(cells(figure, tenth, judged=scale in (None, 1)))
    if failed:
        raise click.ClickException(f"These cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
