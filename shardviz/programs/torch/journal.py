"""What a rank writes down as it runs. It outlives a hang or an abort, and is read without torch."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from shardviz.comm.mismatch import Call
from shardviz.programs.model.program import Phase

Entry = TypeVar("Entry")
Place = tuple[str, int, str]  # file, line and function
Journals = Mapping[int, Sequence[Any]]  # by rank


class CallSite(NamedTuple):
    place: Place
    module: str
    phase: Phase


class TensorInfo(NamedTuple):
    """A tensor. `placements` is empty unless it is a DTensor."""

    shape: tuple[int, ...] = ()
    dtype: str = ""
    placements: str = ""
    bytes: int = 0
    tile_bytes: int = 0


class CallEntry(NamedTuple):
    """A collective that this rank was about to issue."""

    call: Call
    group_bytes: int  # received by all members, if each does as this one
    group_size: int
    axes: tuple[str, ...]
    site: CallSite
    op: int
    cause: str
    implicit: bool
    tensor: TensorInfo
    after: str
    stands_for_all_to_all: bool
    reshard: int | None  # the redistribution that it is a step of
    source: int | None  # the op that made the tensor


class OpEntry(NamedTuple):
    """An op, and the (op, bytes) that made each of its inputs."""

    op: int
    name: str
    site: CallSite
    result: TensorInfo
    inputs: tuple[tuple[int, int], ...]


class ParameterEntry(NamedTuple):
    """A parameter."""

    name: str
    tensor: TensorInfo


class RoundTripEntry(NamedTuple):
    """A redistribution that took back the one before it."""

    reshards: tuple[int, int]
    out: Place
    back: Place
    home: str
    away: str


class UnevenEntry(NamedTuple):
    place: Place
    parts: int
    axes: tuple[str, ...]
    ways: int


class AssumedEntry(NamedTuple):
    """A value was read from a tensor that has none."""

    place: Place


class EndEntry(NamedTuple):
    """How the function ended. A rank that was interrupted or killed has no such entry."""

    how: Literal["returned", "raised", "mismatch", "uneven"]


class MeshEntry(NamedTuple):
    """The axes of a device mesh, with their sizes."""

    axes: tuple[tuple[str, int], ...]


def only(kind: type[Entry], entries: Iterable[Any]) -> list[Entry]:
    return [entry for entry in entries if isinstance(entry, kind)]


def ending(entries: Iterable[Any]) -> str:
    return next((entry.how for entry in only(EndEntry, entries)), "")


class Journal:
    """A file on the rank's own machine, so that its replacement can still read it."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "ab")  # noqa: SIM115

    def write(self, entry: tuple[Any, ...], *, flush: bool = False) -> None:
        pickle.dump(entry, self._file)
        if flush:
            self._file.flush()

    def close(self) -> None:
        self._file.close()


def create() -> str:
    """The path of an empty journal that only this user can read or write."""
    descriptor, path = tempfile.mkstemp(prefix="shardviz-trace-")
    os.close(descriptor)
    return path


def take(path: str) -> list[Any]:
    """Read a journal and remove it. A killed rank may have left half an entry at its end."""
    entries = []
    with open(path, "rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        os.unlink(path)
        while True:
            entries.append(pickle.load(file))
    return entries
