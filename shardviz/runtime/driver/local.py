"""Ranks on this machine, which come from the notebook's one template."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from shardviz.errors import RankError
from shardviz.runtime import capacity
from shardviz.runtime.driver.pool import RankPool
from shardviz.runtime.transport.channel import Channel
from shardviz.runtime.worker import output, supervisor

_MAIN = "from shardviz.runtime.worker import template; template.main({notebook})"


class _Template:
    """The template process, as the notebook holds it."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.log = output.nameless_file()
        # A stray numpy.py in the user's folder must break nothing, but this very shardviz be found.
        home = str(Path(__file__).parents[3])
        path = [entry for entry in import_path() if entry == home or entry != os.getcwd()]
        path.append(home)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN.format(notebook=self.owner)],
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
            process_group=0,  # the stop button and Ctrl-C signal the notebook's whole group
        )
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None

    def request(self, **details: Any) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # check_arrivals says why it ended
            self.process.stdin.write(json.dumps(details).encode() + b"\n")
            self.process.stdin.flush()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.owner == os.getpid():
            self.process.kill()
            self.process.communicate()
            self.log.close()


_template: _Template | None = None
_template_lock = threading.Lock()


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class LocalPool(RankPool):
    """All slots under one supervisor on this machine, reached over loopback."""

    is_local = True

    def __init__(self, size: int, device: str) -> None:
        if device == "cuda":
            capacity.check_gpus(size)
        has_template = _template is not None and _template.is_running
        capacity.check_memory(size, device, forked=supervisor.forks(), has_template=has_template)
        capacity.allow_descriptors(4096 + 2 * size)
        super().__init__(size, "127.0.0.1", 0)
        self._asked: _Template | None = None

    def request_supervisors(self) -> None:
        global _template
        with _template_lock:
            if _template is not None and not _template.is_running:
                _template.stop()
                _template = None
            self._asked = _template = _template or _Template()
            _template.request(
                address=self.listener.address,
                token=self.token,
                environment=dict(os.environ),
                path=import_path(),
            )

    def check_arrivals(self) -> None:
        if self._asked is not None and not self._asked.is_running:
            raise RankError(f"The ranks could not be started. {self.explain_absence()}")

    def explain_absence(self) -> str:
        log = self._asked.log if self._asked else None
        printed = output.tail(log.fileno()).strip() if log and not log.closed else ""
        said = f" It printed:\n{printed}" if printed else ""
        return f"The process that starts them has ended or is stuck.{said}"

    def add_supervisor(self, channel: Channel, hello: dict[str, Any]) -> None:
        if not self.absent:  # asked for twice, by a start that was interrupted and a later one
            channel.close()
            return
        for slot in self.slots:
            slot.host, slot.local_rank, slot.local_size = "localhost", slot.rank, len(self.slots)
            slot.supervisor = channel
