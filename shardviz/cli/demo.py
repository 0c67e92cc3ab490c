"""`shardviz demo`."""

import click

import shardviz as sv
from shardviz.cli.output import Output, with_output
from shardviz.cli.terminal import say

RANKS = 4
EXAMPLES = """\b
Examples:
  shardviz demo
  shardviz demo --html tour.html --save reports
"""


@click.command("demo", epilog=EXAMPLES, short_help="Run the three analyses on sample data.")
@with_output(html="shardviz-demo.html")
def command(output: Output) -> None:
    """Run a sharded matmul, route a click log and split a graph, on 4 local ranks.

    The data is synthetic. Open the page that this writes in any browser.
    """
    say(f"Running three analyses of synthetic data on {RANKS} local ranks.\n", err=True)
    plan = sv.axes.resolve(
        sv.axes.matmul((512, 1024), (1024, 256)),
        mesh={"x": 2, "y": 2},
        operands=[("x", "y"), ("y", "x")],
        results=[("x", None)],
    )
    loads = sv.buckets.analyze(sv.datasets.click_log(), sv.datasets.click_tables(), ranks=RANKS)
    edges, communities = sv.datasets.community_graph()
    splits = sv.splits.analyze(edges, labels=communities, ranks=RANKS)
    output.deliver([plan, plan.run(ranks=RANKS), loads, splits])
