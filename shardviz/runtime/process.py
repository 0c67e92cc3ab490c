"""A rank's process, as the supervisor that started it holds it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable

import psutil

from shardviz.runtime import capture
from shardviz.runtime.messages import Frame, Place
from shardviz.runtime.worker import rank

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_FRESH = "from shardviz.runtime.worker import rank; rank.serve_from_stdin()"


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
    """Starts a rank. `forget_parent` drops what a forked child must not keep open."""

    def __init__(
        self, address: tuple[str, int], token: str, place: Place, forget_parent: Callable[[], None]
    ) -> None:
        self.place = place
        self._output = capture.nameless_file()
        self._stack = capture.nameless_file()
        self._code: int | None = None
        self._fresh: subprocess.Popen[bytes] | None = None
        if forks():
            self._pid = fork(lambda: self._become_rank(address, token, forget_parent))
        else:
            self._pid = self._spawn(address, token)

    def _become_rank(
        self, address: tuple[str, int], token: str, forget_parent: Callable[[], None]
    ) -> None:
        forget_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(self._output.fileno(), 1)
        os.dup2(self._output.fileno(), 2)
        rank.serve(address, token, self.place, self._stack.fileno())

    def _spawn(self, address: tuple[str, int], token: str) -> int:
        self._fresh = subprocess.Popen(
            [sys.executable, "-P", "-c", _FRESH],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[self._stack.fileno()],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )
        assert self._fresh.stdin is not None
        with self._fresh.stdin as pipe:
            orders = [address, token, self.place, self._stack.fileno(), sys.path]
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

    def last_words(self) -> str:
        return capture.tail(self._output.fileno())

    def ask_for_stack(self) -> None:
        self._stack.truncate(0)
        self.send_signal(signal.SIGUSR1)

    def stack(self) -> list[Frame]:
        """The main thread's frames as written so far, outermost first."""
        dump = os.pread(self._stack.fileno(), 1 << 20, 0).decode(errors="replace")
        main_thread = dump.strip().rpartition("\n\n")[2]
        found = reversed(_FRAME.findall(main_thread))
        return [(file, int(line), function, "") for file, line, function in found]

    def close_files(self) -> None:
        self._output.close()
        self._stack.close()
