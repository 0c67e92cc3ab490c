"""A process for jaxlib to work in, since some modules make it abort.

It serves one call at a time, and ends when its parent does.
"""

import atexit
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from shardviz.errors import InputError, ShardvizError
from shardviz.programs.jax.internals import version_hint

_START = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as c; c.serve(*sys.argv[1:3])"


class JaxlibCrash(InputError):
    """A signal ended the child while it worked on a module."""


class JaxlibProcess:
    """`module`'s functions, run elsewhere. The process loads them in the background."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the child
        self._parent = os.getpid()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, module, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "JAX_PLATFORMS": "cpu", **(environment or {})},
                process_group=0,  # An interrupt is for the parent to handle.
            )
        atexit.register(self.close)

    @property
    def usable(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def call(self, function: str, *arguments: Any, timeout: float | None) -> Any:
        seen = os.fstat(self._output.fileno()).st_size
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                raise ShardvizError(
                    f"jaxlib had not finished with the module after {timeout:g} s. "
                    "Pass a larger timeout=, or None."
                )
            failed, value = self._connection.recv()
        except (EOFError, ConnectionError):
            error = self._death(seen)
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise
        if failed:
            raise value
        return value

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.usable:
            self._process.kill()
            self._process.wait()
        self._connection.close()
        self._output.close()

    def _death(self, seen: int) -> ShardvizError:
        status = self._process.wait()
        self._output.seek(seen)
        said = self._output.read(100_000).decode(errors="replace").strip()
        if status >= 0:
            return ShardvizError(f"jaxlib could not be loaded:\n{said[-1000:]}\n{version_hint()}")
        if status == -signal.SIGKILL:
            return ShardvizError(
                "The process that ran jaxlib was killed, perhaps for lack of memory. "
                "Try again, with fewer layers or a smaller mesh if it recurs."
            )
        words = f" It said: {said.splitlines()[0][:500]}" if said else ""
        return JaxlibCrash(
            f"jaxlib crashed on this module ({signal.Signals(-status).name}), in a process of its "
            f"own.{words}\nLook for what Shardy does not check: a recursive call, a function with "
            f"no body, or a rule that does not fit its op. {version_hint()}"
        )


def serve(module: str, descriptor: str) -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    connection, functions = Connection(int(descriptor)), importlib.import_module(module)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        connection.send(_outcome(getattr(functions, function), arguments))


def _outcome(function: Any, arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        return False, function(*arguments)
    except ShardvizError as error:
        return True, error
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:1000]}"
        return True, ShardvizError(f"jaxlib failed on this module. {cause}\n{version_hint()}")


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
