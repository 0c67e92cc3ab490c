"""The parent of some of a cluster's ranks. It runs no user code, so it always answers.

It starts, signals and ends ranks for the notebook, and says how they died. A local cluster has one
for all its ranks; under torchrun, each process that torchrun starts is the supervisor of one rank.
"""

import os
import selectors
import signal
import sys
import time
from typing import Any

from shardviz.runtime import capacity
from shardviz.runtime.messages import Exit, Memory, Place, Stacks
from shardviz.runtime.process import RankProcess
from shardviz.runtime.wire import Channel

_TICK = 0.05  # seconds between looks at the ranks
_STACK_PATIENCE = 2.0


class Supervisor:
    def __init__(self, channel: Channel, address: tuple[str, int], token: str) -> None:
        self._channel = channel
        self._address = address
        self._token = token
        self._ranks: dict[int, RankProcess] = {}

    def serve(self, parent: int) -> None:
        """Follow orders until the notebook or `parent` is gone, then end every rank."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        orders = selectors.PollSelector()
        orders.register(self._channel.socket, selectors.EVENT_READ)
        try:
            while os.getppid() == parent:
                if orders.select(_TICK):
                    self._obey(*self._channel.receive())
                self._report_exits()
        except ConnectionError:
            pass  # the notebook has closed the cluster, or has ended
        finally:
            self._kill(list(self._ranks))

    def _obey(self, order: str, details: Any) -> None:
        if order == "start":
            self._start(details)
            return
        ranks = [rank for rank in details if rank in self._ranks]
        if order == "kill":
            self._kill(ranks)
        elif order == "stacks":
            self._send_stacks(ranks)
        elif order == "memory":
            self._channel.send(Memory({rank: self._ranks[rank].memory() for rank in ranks}))
        elif order == "interrupt":
            for rank in ranks:
                self._ranks[rank].send_signal(signal.SIGINT)

    def _start(self, places: list[Place]) -> None:
        capacity.allow_descriptors(4096 + 16 * places[0].size)
        self._kill([place.rank for place in places if place.rank in self._ranks])
        for place in places:
            self._ranks[place.rank] = RankProcess(self._address, self._token, place, self._forget)

    def _forget(self) -> None:
        self._channel.close()
        for process in self._ranks.values():
            process.close_files()

    def _kill(self, ranks: list[int]) -> None:
        processes = [self._ranks.pop(rank) for rank in ranks]
        for process in processes:
            process.kill()
        for process in processes:
            process.exit_code(wait=True)
            process.close_files()

    def _report_exits(self) -> None:
        for rank, process in list(self._ranks.items()):
            if (code := process.exit_code()) is not None:
                self._channel.send(Exit(rank, process.place.life, code, process.last_words()))
                self._kill([rank])

    def _send_stacks(self, ranks: list[int]) -> None:
        for rank in ranks:
            self._ranks[rank].ask_for_stack()
        deadline = time.monotonic() + _STACK_PATIENCE
        before = None
        while True:
            time.sleep(_TICK)
            stacks = {rank: self._ranks[rank].stack() for rank in ranks}
            if (stacks == before and all(stacks.values())) or time.monotonic() > deadline:
                break
            before = stacks
        self._channel.send(Stacks(stacks))
