"""A rank's entries, in a file on its own machine, so that its replacement can still read them."""

import contextlib
import os
import pickle
import tempfile
from typing import Any


class Journal:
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
