"""A module after Shardy's passes, as plain values that can leave the process that ran them."""

from typing import Any, NamedTuple

# The ops that change only where a tensor lies, with the kind of collective that each one is.
TRANSFERS = {
    "sdy.all_gather": "all_gather",
    "sdy.all_reduce": "all_reduce",
    "sdy.all_slice": "local",
    "sdy.all_to_all": "all_to_all",
    "sdy.collective_permute": "permute",
    "sdy.reduce_scatter": "reduce_scatter",
    "sdy.replicated_to_unreduced": "local",
    "sdy.reshard": "reshard",
    "sdy.sharded_to_unreduced": "local",
}
# The file name that MLIR gives to the text that it parses.
OWN_TEXT = "-"


class Layout(NamedTuple):
    """A sharding as Shardy prints it, and the name of its mesh."""

    mesh: str
    text: str


class Tensor(NamedTuple):
    """`element` is MLIR's name, or "" for a token. With no layout, a tensor is replicated."""

    shape: tuple[int, ...]
    element: str
    layout: Layout | None = None


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Place(NamedTuple):
    """JAX's name stack, and the Python stack, innermost first."""

    scope: str = ""
    frames: tuple[Frame, ...] = ()


class Node(NamedTuple):
    """An op. Its operands and results index `Snapshot.tensors`, and lie as the op runs.

    `given` has the results' layouts before reshards were inserted, and is None for an op that
    Shardy itself inserted.
    """

    id: int
    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    given: tuple[Layout | None, ...] | None
    place: Place
    details: dict[str, Any]
    regions: tuple["Block", ...]


class Block(NamedTuple):
    """A function's body, or a region's. Its last node returns."""

    arguments: tuple[int, ...]
    nodes: tuple[Node, ...]


class Transfer(NamedTuple):
    """One of Shardy's collectives. `reduced` is the text of an all-reduce's axes."""

    kind: str
    source: Tensor
    target: Tensor
    reduced: str = ""


class Snapshot(NamedTuple):
    """The module with its reshards, and the collectives that each of those became.

    A reshard with no entry in `transfers` was merged into a later one, or erased.
    """

    meshes: dict[str, tuple[dict[str, int], list[int]]]  # axes and device ids, by name
    tensors: list[Tensor]
    functions: dict[str, Block]
    entry: str
    argument_names: list[str]
    result_names: list[str]
    transfers: dict[int, list[Transfer]]
