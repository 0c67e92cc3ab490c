"""Ranks that a notebook can call."""

import numbers
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

from shardviz.errors import InputError, unknown
from shardviz.runtime.crew import START_TIMEOUT, Crew
from shardviz.runtime.local import LocalRoster
from shardviz.runtime.packing import Parcel, pack
from shardviz.runtime.roster import Roster

MAX_RANKS = 1 << 16


class Cluster:
    """Ranks in one `torch.distributed` group."""

    def __init__(self, size: int, *, device: str = "cpu", timeout: float | None = 600) -> None:
        self._open(LocalRoster(checked_size(size), device), device, timeout)
        try:
            self._crew.start(START_TIMEOUT)
        except BaseException:
            self.close()
            raise

    def _open(self, roster: Roster, device: str, timeout: float | None) -> None:
        self.timeout = timeout
        self._crew = Crew(roster, device)
        self._turn = threading.RLock()
        self._finalizer = weakref.finalize(self, roster.close)

    @property
    def size(self) -> int:
        return len(self._crew.roster.seats)

    @property
    def device(self) -> str:
        return self._crew.device

    @property
    def backend(self) -> str:
        return self._crew.backend

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def run(self, fn: Callable[..., Any], /, *args: Any) -> list[Any]:
        return self._call(fn, None, args, "Running")

    def map(self, fn: Callable[..., Any], items: Iterable[Any], /, *args: Any) -> list[Any]:
        return self._call(fn, list(items), args, "Running")

    def _call(
        self, fn: Any, items: Any, args: tuple[Any, ...], label: str, *, own_code: bool = False
    ) -> list[Any]:
        shared = pack((fn, args))
        requests = [[shared]] * self.size if items is None else [[shared, pack(x)] for x in items]
        with self._turn:
            return self._crew.call(requests, self.timeout, label, own_code=own_code)

    def restart(self) -> None:
        with self._turn:
            self._crew.restart()
            self._crew.start(START_TIMEOUT)

    def close(self) -> None:
        with self._turn:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def checked_size(size: Any) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise InputError(f"The number of ranks is {size!r}. Give a whole number, 1 or more.")
    return int(size)
