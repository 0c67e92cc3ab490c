"""`shardviz splits` and `shardviz audit`."""

import os
from pathlib import Path
from typing import Any

import click

import shardviz as sv
from shardviz.cli import options
from shardviz.cli.output import Output, Target, with_output
from shardviz.cli.terminal import say
from shardviz.errors import InputError

EXAMPLES = """\b
Examples:
  shardviz splits edges.csv --val 0.1 --test 0.2
  shardviz splits edges.csv --method sorted --world-size 64 --fail-on error
  shardviz splits --nodes users.parquet --column userId --write membership
"""
AUDIT_EXAMPLES = """\b
Examples:
  shardviz audit train.csv valid.csv test.csv --undirected --fail-on error
  shardviz audit 'train=2024/*.parquet' 'test=2025/*.parquet' --column userId
  shardviz audit nodes_with_split.csv --labels classes.csv
"""


def _input(flag: str, help: str) -> Any:
    return click.option(flag, multiple=True, type=options.INPUT, help=help)


def _edge_type(context: click.Context, param: click.Parameter, text: str | None) -> Any:
    names = () if text is None else tuple(name.strip() for name in text.split(","))
    if names and (len(names) != 3 or not all(names)):
        raise click.BadParameter(f"{text!r} is not three names, such as user,rates,movie.")
    return names


_shared = options.options(
    click.option("--src", metavar="COLUMN", help="The column of the edges' sources."),
    click.option("--dst", metavar="COLUMN", help="The column of their destinations."),
    click.option(
        "--edge-type",
        callback=_edge_type,
        metavar="user,rates,movie",
        help="For edges that join two types of node.",
    ),
    click.option("--column", metavar="COLUMN", help="The column of nodes."),
    _input("--labels", "A table of each node and its class."),
    click.option("--batch-size", type=int, metavar="N", help="Check that ranks take equal steps."),
    options.with_ranks,
)


def _typed(edges: Any, edge_type: tuple[str, ...]) -> Any:
    return {edge_type: edges} if edges and edge_type else edges


def _arguments(given: dict[str, Any], files: options.Opener) -> dict[str, Any]:
    opened = {name: files(given[name]) for name in given.keys() & {"nodes", "labels", "partition"}}
    for name in given.keys() & {"edges", "negatives"}:
        opened[name] = _typed(files(given[name]), given["edge_type"])
    return options.stated(given | opened | {"edge_type": None})


@click.command("splits", epilog=EXAMPLES, short_help="Whether ranks agree on every node's split.")
@click.argument("edges", nargs=-1, type=options.INPUT)
@_input("--nodes", "Split these nodes, not the edges' ends.")
@click.option("--val", type=float, metavar="SHARE", help="Of the nodes.  [default: 0.1]")
@click.option("--test", type=float, metavar="SHARE", help="Of the nodes.  [default: 0.1]")
@click.option("--method", help="gigl, sorted or stable.  [default: gigl]")
@click.option("--seed", type=int, help="Of the stable method.  [default: 0]")
@click.option("--anchor", help="Which ends are split: both, src or dst.  [default: both]")
@click.option("--dtype", help="int32 or int64, as the training job holds its ids.")
@click.option("--deal", help="Which rank gets a row: slices, src or dst.")
@_input("--partition", "A table of each node and its rank.")
@click.option("--write", type=Target(file_okay=False), help="Write each node's split as Parquet.")
@options.world_size
@_shared
@with_output()
@options.with_files
def command(output: Output, files: options.Opener, write: Path | None, **given: Any) -> None:
    """Let each rank split its nodes, and check that every node is in one split everywhere.

    EDGES is files, folders or globs.
    """
    if not given["edges"] and not given["nodes"]:
        raise click.UsageError("Give EDGES, or --nodes.")
    report = sv.splits.analyze(**_arguments(given, files))
    if write:
        say(f"Wrote {report.to_parquet(write)}", err=True)
    output.deliver([report])


@click.command(epilog=AUDIT_EXAMPLES, short_help="What leaks between splits that you have.")
@click.argument("splits", nargs=-1, required=True, type=options.INPUT)
@click.option("--undirected", is_flag=True, help="An edge and its reverse are one edge.")
@_input("--nodes", "All the graph's nodes, to find those in no split.")
@_input("--edges", "All the graph's edges, to check negatives against.")
@_input("--negatives", "Negative edges.")
@_shared
@with_output()
@options.with_files
def audit(output: Output, files: options.Opener, splits: tuple[str, ...], **given: Any) -> None:
    """Find the nodes or edges that leak between splits, whatever made them.

    Each of SPLITS is NAME=PATH, or a path whose file name is the split's. A lone path is a table
    with a "split" column.
    """
    named = _by_name(splits)
    is_lone = len(splits) == 1 and [*named.values()] == [[*splits]]
    if is_lone and given["edge_type"]:
        raise click.UsageError("--edge-type needs a path for each split.")
    by_name = {name: _typed(files(paths), given["edge_type"]) for name, paths in named.items()}
    data = files(splits) if is_lone else by_name
    output.deliver([sv.splits.audit(data, **_arguments(given, files))])


def _by_name(splits: tuple[str, ...]) -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    for text in splits:
        name, _, path = text.partition("=")
        if not path or os.sep in name or os.path.exists(text):  # such as logs/day=1
            name, path = Path(text).name.split(".")[0], text
            if name in named:  # joining them unasked would hide their leaks
                raise InputError(f"Two paths give the name {name!r}. Write each as NAME=PATH.")
        named.setdefault(name, []).append(path)
    return named
