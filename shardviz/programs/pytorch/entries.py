"""What a rank writes in its journal. The notebook reads these without loading torch."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from shardviz.programs.records import Phase

Entry = TypeVar("Entry")
Place = tuple[str, int, str]  # file, line and function


class Site(NamedTuple):
    place: Place
    module: str
    phase: Phase


class Facts(NamedTuple):
    """A tensor. `placements` is empty unless it is a DTensor."""

    shape: tuple[int, ...] = ()
    dtype: str = ""
    placements: str = ""
    bytes: int = 0
    tile_bytes: int = 0


class Channel(NamedTuple):
    """A process group, or a sender and its receiver. Its members must make the same calls."""

    name: str
    members: tuple[int, ...]


class Pieces(NamedTuple):
    """The bytes that an all-to-all sends to each member, and expects from each."""

    sent: tuple[int, ...]
    expected: tuple[int, ...]


class Issued(NamedTuple):
    """A collective that this rank was about to issue."""

    kind: str
    channel: Channel | None  # None for a receive from any rank
    signature: str  # what the members must agree on
    group_bytes: int  # received by all members, if each does as this one
    group_size: int
    axes: tuple[str, ...]
    site: Site
    op: int
    cause: str
    implicit: bool
    tensor: Facts
    after: str
    stands_for_all_to_all: bool
    reshard: int | None  # the redistribution that it is a step of
    source: int | None  # the op that made the tensor
    pieces: Pieces | None


class Ran(NamedTuple):
    """An op, and the (op, bytes) that made each of its inputs."""

    op: int
    name: str
    site: Site
    result: Facts
    inputs: tuple[tuple[int, int], ...]


class Held(NamedTuple):
    """A parameter."""

    name: str
    tensor: Facts


class Undid(NamedTuple):
    """A redistribution that took back the one before it."""

    reshards: tuple[int, int]
    out: Place
    back: Place
    home: str
    away: str


class Uneven(NamedTuple):
    place: Place
    parts: int
    axes: tuple[str, ...]
    ways: int


class Assumed(NamedTuple):
    """A value was read from a tensor that has none."""

    place: Place


class Ended(NamedTuple):
    """How the function ended. A rank that was interrupted or killed has no such entry."""

    how: Literal["returned", "raised", "parted", "uneven"]


class Meshed(NamedTuple):
    """The axes of a device mesh, with their sizes."""

    axes: tuple[tuple[str, int], ...]


def only(kind: type[Entry], entries: Iterable[Any]) -> list[Entry]:
    return [entry for entry in entries if isinstance(entry, kind)]


def ending(entries: Iterable[Any]) -> str:
    return next((entry.how for entry in only(Ended, entries)), "")
