"""The parent of some of a cluster's ranks. It runs no user code, so it always answers.

It starts, signals and ends ranks for the notebook, and says how they died. A local cluster has one
for all its ranks; under torchrun, each process that torchrun starts is the supervisor of one rank.
"""

import contextlib
import json
import os
import re
import selectors
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from shardviz.runtime import capacity
from shardviz.runtime.transport.channel import Channel
from shardviz.runtime.transport.messages import Exit, Frame, Memory, RankInfo, Stacks
from shardviz.runtime.worker import output
from shardviz.runtime.worker.rank import STACK_SIGNAL, serve

_TICK = 0.05  # seconds between looks at the ranks
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_FRESH = "from shardviz.runtime.worker import rank; rank.serve_from_stdin()"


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
                for process in self._ranks.values():
                    process.bound_output()
        except ConnectionError:
            pass  # the notebook has closed the cluster, or has ended
        finally:
            self._kill(list(self._ranks))

    def _obey(self, order: str, details: Any, patience: float = 0) -> None:
        if order == "start":
            self._start(details)
            return
        ranks = [rank for rank in details if rank in self._ranks]
        if order == "kill":
            self._kill(ranks)
        elif order == "stacks":
            self._send_stacks(ranks, patience)
        elif order == "memory":
            self._channel.send(Memory({rank: self._ranks[rank].memory() for rank in ranks}))
        elif order == "interrupt":
            for rank in ranks:
                self._ranks[rank].send_signal(signal.SIGINT)

    def _start(self, infos: list[RankInfo]) -> None:
        capacity.allow_descriptors(4096 + 16 * infos[0].size)
        self._kill([info.rank for info in infos if info.rank in self._ranks])
        for info in infos:
            self._ranks[info.rank] = RankProcess(self._address, self._token, info, self._forget)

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
                self._channel.send(Exit(rank, process.info.generation, code, process.last_output()))
                self._kill([rank])

    def _send_stacks(self, ranks: list[int], patience: float) -> None:
        for rank in ranks:
            self._ranks[rank].ask_for_stack()
        deadline = time.monotonic() + patience
        before = None
        while True:
            time.sleep(_TICK)
            stacks = {rank: self._ranks[rank].stack() for rank in ranks}
            if (stacks == before and all(stacks.values())) or time.monotonic() > deadline:
                break
            before = stacks
        self._channel.send(Stacks(stacks))


def forks() -> bool:
    """Whether ranks are forked, or are fresh processes. Forking torch is safe on Linux only."""
    default = "fork" if sys.platform == "linux" else "spawn"
    return os.environ.get("SHARDVIZ_START", default) == "fork"


def fork(main: Callable[[], None]) -> int:
    """Run `main` in a forked child that leads its own process group, and return its id."""
    if pid := os.fork():
        return pid
    code = 0
    try:
        os.setpgid(0, 0)
        main()
    except SystemExit:
        pass
    except BaseException:
        code = 1
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(code)  # a child that returned would carry on as its parent


class RankProcess:
    """One rank's process. `forget_parent` closes what a forked child must not keep."""

    def __init__(
        self,
        address: tuple[str, int],
        token: str,
        info: RankInfo,
        forget_parent: Callable[[], None],
    ) -> None:
        self.info = info
        self._output = output.nameless_file()
        self._stack = output.nameless_file()
        self._code: int | None = None
        self._fresh: subprocess.Popen[bytes] | None = None
        lifeline, self._lifeline = os.pipe()
        self._files = self._stack.fileno(), lifeline  # what `serve` takes
        if forks():
            self._pid = fork(lambda: self._become_rank(address, token, forget_parent))
        else:
            self._pid = self._spawn(address, token)
        os.close(lifeline)

    def _become_rank(
        self, address: tuple[str, int], token: str, forget_parent: Callable[[], None]
    ) -> None:
        forget_parent()
        os.close(self._lifeline)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(self._output.fileno(), 1)
        os.dup2(self._output.fileno(), 2)
        serve(address, token, self.info, *self._files)

    def _spawn(self, address: tuple[str, int], token: str) -> int:
        self._fresh = subprocess.Popen(
            [sys.executable, "-P", "-c", _FRESH],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=self._files,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )
        assert self._fresh.stdin is not None
        with self._fresh.stdin as pipe:
            orders = [address, token, self.info, self._files, sys.path]
            pipe.write(json.dumps(orders).encode())
        return self._fresh.pid

    def exit_code(self, *, wait: bool = False) -> int | None:
        """The exit code (minus the signal, if one ended it), or None while it runs."""
        if self._fresh is not None:
            self._code = self._fresh.wait() if wait else self._fresh.poll()
        elif self._code is None:
            ended, status = os.waitpid(self._pid, 0 if wait else os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if ended else None
        return self._code

    def send_signal(self, number: int) -> None:
        if self._code is None:  # once reaped, the id may be someone else's
            os.kill(self._pid, number)

    def kill(self) -> None:
        """End the rank, and whatever it started."""
        self.send_signal(signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)

    def memory(self) -> int:
        """Its own pages and its part of the shared ones, where the system can tell them apart."""
        try:
            process = psutil.Process(self._pid)
            return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
        except psutil.Error:
            return 0

    def last_output(self) -> str:
        return output.tail(self._output.fileno())

    def bound_output(self) -> None:
        output.bound(self._output.fileno())

    def ask_for_stack(self) -> None:
        self._stack.truncate(0)
        self.send_signal(STACK_SIGNAL)

    def stack(self) -> list[Frame]:
        """The main thread's frames as written so far, outermost first."""
        dump = os.pread(self._stack.fileno(), 1 << 20, 0).decode(errors="replace")
        main_thread = dump.strip().rpartition("\n\n")[2]
        found = reversed(_FRAME.findall(main_thread))
        return [(file, int(line), function, "") for file, line, function in found]

    def close_files(self) -> None:
        self._output.close()
        self._stack.close()
        os.close(self._lifeline)
