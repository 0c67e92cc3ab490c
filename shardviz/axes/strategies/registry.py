"""The strategies, by the names that `resolve` takes."""

from collections.abc import Callable
from functools import partial

from shardviz.axes.model.problem import Problem
from shardviz.axes.strategies.search import cheapest
from shardviz.axes.strategies.shardy import shardy
from shardviz.axes.strategies.steps import AxisChoice

STRATEGIES: dict[str, Callable[[Problem], AxisChoice]] = {
    "shardy": shardy,
    "erase": partial(shardy, trim=False),
    "common_prefix": partial(shardy, shared_only=True),
    "best": lambda problem: cheapest(problem, shardy(problem)),
}
