"""How often a `while` runs, where it counts from one constant to another, as a scan does."""

from collections.abc import Callable

from shardviz.programs.shardy.snapshot import Block, Node

# Ops that leave a scalar's value as it is.
KEEPS_VALUE = {"stablehlo.convert", "sdy.reshard"}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE"}

Constants = Callable[[int], int | None]


class _Region:
    """Traces values back within the condition or the body."""

    def __init__(self, block: Block) -> None:
        self.arguments, self.returned = block.arguments, block.nodes[-1].operands
        self._makers = {result: node for node in block.nodes for result in node.results}

    def origin(self, value: int) -> int:
        while value in self._makers and self._makers[value].name in KEEPS_VALUE:
            value = self._makers[value].operands[0]
        return value

    def maker(self, value: int) -> Node | None:
        return self._makers.get(self.origin(value))

    def carried(self, value: int) -> int | None:
        """Which of the loop's carried values this is."""
        origin = self.origin(value)
        return self.arguments.index(origin) if origin in self.arguments else None


def invariants(loop: Node) -> set[int]:
    """The carried values that the body hands on untouched."""
    body = _Region(loop.regions[1])
    return {index for index, value in enumerate(body.returned) if body.carried(value) == index}


def trip_count(loop: Node, outside: Constants) -> int | None:
    """`outside` gives the value of a constant that was made before the loop."""
    condition, body = map(_Region, loop.regions)
    fixed = invariants(loop)

    def constant(region: _Region, value: int) -> int | None:
        index, maker = region.carried(value), region.maker(value)
        if index is not None:
            return outside(loop.operands[index]) if index in fixed else None
        return maker.details.get("constant") if maker else outside(region.origin(value))

    def step(index: int) -> int | None:
        update = body.maker(body.returned[index])
        if update is None or update.name not in ("stablehlo.add", "stablehlo.subtract"):
            return None
        adds = update.name == "stablehlo.add"
        for counter, amount in [update.operands, update.operands[::-1]][: 1 + adds]:
            size = constant(body, amount)
            if body.carried(counter) == index and size is not None:
                return size if adds else -size
        return None

    test = condition.maker(condition.returned[0])
    if test is None or test.details.get("direction") not in _MIRRORED:
        return None
    direction, (left, right) = test.details["direction"], test.operands
    for counter, bound, how in ((left, right, direction), (right, left, _MIRRORED[direction])):
        index, stop = condition.carried(counter), constant(condition, bound)
        if index is not None and stop is not None:
            start, stride = outside(loop.operands[index]), step(index)
            if start is not None and stride:
                return _trips(start, stop, stride, how)
    return None


def _trips(start: int, stop: int, stride: int, direction: str) -> int | None:
    if direction == "NE":
        trips, missed = divmod(stop - start, stride)
        return None if missed or trips < 0 else trips
    sign = 1 if direction in ("LT", "LE") else -1
    distance = sign * (stop - start) + (direction in ("LE", "GE"))
    if distance <= 0:
        return 0
    return -(-distance // (sign * stride)) if sign * stride > 0 else None
