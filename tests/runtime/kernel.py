"""A real Jupyter kernel."""

import os
import re
import sys
from dataclasses import dataclass, field

from jupyter_client import KernelManager


@dataclass
class Cell:
    """All that a cell showed before it ended."""

    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    error: str | None = None
    traceback: str = ""
    displays: list = field(default_factory=list)


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(connection_file=str(folder / "kernel.json"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        env = {**os.environ, "TMPDIR": str(self.scratch)}
        for name in ("TQDM_DISABLE", "PYTEST_CURRENT_TEST"):
            env.pop(name, None)
        self.manager.start_kernel(cwd=self.scratch, env=env)
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def start(self, code, **header):
        content = {"code": code, "silent": False, "stop_on_error": False}
        return self.send(self.client.shell_channel, "execute_request", content, **header)

    def finish(self, request):
        cell = Cell()
        while True:
            message = self.client.get_iopub_msg(timeout=200)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif kind == "execute_result":
                cell.value = content["data"]["text/plain"]
            elif kind in ("display_data", "update_display_data"):
                cell.displays.append(content["data"])
            elif kind == "error":
                cell.error = re.sub(r"\x1b\[.*?m", "", f"{content['ename']}: {content['evalue']}")
                cell.traceback = "\n".join(content["traceback"])
            elif kind == "status" and content["execution_state"] == "idle":
                return cell

    def run(self, code, **header):
        return self.finish(self.start(code, **header))

    def value(self, code, **header):
        cell = self.run(code, **header)
        assert cell.error is None, cell.error
        return cell.value

    def send(self, channel, kind, content, **header):
        message = self.client.session.msg(kind, content)
        message["header"].update(header)
        channel.send(message)
        return message["header"]["msg_id"]

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
