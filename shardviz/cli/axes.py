"""`shardviz axes`."""

import re
from typing import Any

import click

import shardviz as sv
from shardviz.cli.options import stated
from shardviz.cli.output import Output, with_output

EXAMPLES = """\b
Examples:
  shardviz axes 'ik,kj->ij' --shape 8x32 --shape 32x16 --mesh x=4,y=2 \\
      --operand x,y --operand y,x --result x,_ --run
  shardviz axes '([ij])->([i, j]) {i=4, j=16}' --mesh x=8 --operand '[{"x"}]'
  shardviz axes --shape 8x8 --mesh x=4 --operand x,_ --result _,x
"""


def _shapes(context: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
    for text in texts:
        if not re.fullmatch(r"([0-9]{1,18}([x×,][0-9]{1,18})*)?", text):
            raise click.BadParameter(f"{text!r} is not a shape such as 8x32.")
    return tuple(tuple(map(int, re.findall("[0-9]+", text))) for text in texts)


def _shardings(context: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
    """The short form, which needs no quotes in a shell, as a tuple. Other text stays text."""
    return tuple(
        tuple(None if dim in ("_", "None") else tuple(dim.split("+")) for dim in text.split(","))
        if re.fullmatch(r"\w+([,+]\w+)*", text)
        else text
        for text in texts
    )


@click.command("axes", epilog=EXAMPLES, short_help="Which mesh axes an op gets, and what moves.")
@click.argument("rule", required=False)
@click.option("--mesh", required=True, metavar="x=4,y=2", help="Each axis and its size.")
@click.option(
    *("--operand", "operands"),
    multiple=True,
    callback=_shardings,
    metavar="SHARDING",
    help="Once for each operand.",
)
@click.option(
    *("--result", "results"),
    multiple=True,
    callback=_shardings,
    metavar="SHARDING",
    help="Once for each result.",
)
@click.option(
    *("--shape", "shapes"),
    multiple=True,
    callback=_shapes,
    metavar="8x32",
    help="Once for each operand of an einsum, or each tensor of a rule.",
)
@click.option("--dtype", help="Of every tensor.  [default: float32]")
@click.option("--strategy", help="shardy, erase, common_prefix or best.  [default: shardy]")
@click.option("--op", help="The op of a rule, if it is reshape, sort or concatenate.")
@click.option("--hardware", metavar="h100", help="Also estimate the time on this preset.")
@click.option("--jaxlib", metavar="VERSION", help="Whose Shardy to follow.  [default: 0.10.2]")
@click.option("--run", is_flag=True, help="Also move real tiles on as many ranks as the mesh has.")
@with_output()
def command(output: Output, rule: str | None, run: bool, **given: Any) -> None:
    """Choose the mesh axes of each factor of an op, and work out what has to move.

    RULE is an einsum or a rule in Shardy's notation. Without one, a single tensor is resharded from
    --operand to --result, or just laid out.

    A SHARDING is Shardy's text, a PartitionSpec, or each dim's axes in short: x+y,_ splits the
    first dim over x and y, and leaves the second whole.
    """
    arguments = stated(given)
    if rule is None:
        report = _one_tensor(**arguments)
    elif "[" in rule:
        report = sv.axes.resolve(rule, **arguments)
    else:
        report = sv.axes.resolve(sv.axes.einsum(rule, *arguments.pop("shapes", ())), **arguments)
    if run and not hasattr(report, "run"):
        raise click.UsageError("--run needs something to run: give a RULE or a --result.")
    output.deliver([report, report.run()] if run else [report])


def _one_tensor(shapes: Any = (), operands: Any = (), results: Any = (), **options: Any) -> Any:
    if len(shapes) != 1 or len(operands) != 1 or len(results) > 1:
        raise click.UsageError(
            "Give a RULE, or one --shape, one --operand and at most one --result."
        )
    if options.keys() & {"strategy", "op", "jaxlib"}:
        raise click.UsageError("--strategy, --jaxlib and --op need a RULE.")
    if results:
        return sv.axes.reshard_plan(shapes[0], operands[0], results[0], **options)
    if "hardware" in options:
        raise click.UsageError("--hardware needs something to time: give a RULE or a --result.")
    return sv.axes.tiles(shapes[0], operands[0], **options)
