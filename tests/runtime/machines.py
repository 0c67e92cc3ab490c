"""Machines for tests: network namespaces on one bridge, or else this machine's loopback."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.runtime.helpers import descendants, eventually

_CLONE_NEWNET = 0x40000000


class Loopback:
    """Each machine is a torchrun agent on this one."""

    address = "127.0.0.1"
    variables = (("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0"),)

    def __init__(self, folder):
        self._folder = folder
        self._agents = {}

    def on_notebooks_machine(self, function):
        return function()

    def launch(self, machine, command):
        """Run a shell command, as typed, in the machine's own folder."""
        folder = self.folder(machine)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "TMPDIR": str(folder)}
        env["PYTHONPATH"] = str(Path(__file__).parents[2])  # for the tests' functions
        env.update(self.variables)
        with open(folder / "log", "w") as log:
            words = [*self._entering(machine), "sh", "-c", f"exec {command}"]
            agent = subprocess.Popen(words, cwd=folder, env=env, stdout=log, stderr=log)
        self._agents[machine] = agent
        return agent

    def folder(self, machine):
        (self._folder / machine).mkdir(exist_ok=True)
        return self._folder / machine

    def _entering(self, machine):
        return []

    def cut_off(self, machine):
        """Loopback cannot be cut, so the machine fails instead."""
        self._kill(self._agents[machine])

    def _kill(self, agent):
        if agent.poll() is None:
            for pid in [agent.pid, *descendants(agent.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        agent.wait()

    def close(self):
        for agent in self._agents.values():
            self._kill(agent)


class Namespaces(Loopback):
    """The notebook's side has a namespace too, so no packet can leave, and none needs undoing."""

    address = "10.77.0.1"
    variables = ()

    def __init__(self, folder):
        super().__init__(folder)
        self._holders = {}
        self._make("notebook")
        self._ip("notebook", "link add name hub type bridge", "link set hub up")
        self._ip("notebook", f"address add {self.address}/24 dev hub")

    @staticmethod
    def are_possible():
        probe = "ip link add name hub type bridge && ip link add name one type veth peer name two"
        command = (
            f"unshare --net --uts --mount sh -c '{probe} && mount --bind /dev/null /etc/hosts'"
        )
        return subprocess.run(command, shell=True, capture_output=True).returncode == 0

    def on_notebooks_machine(self, function):
        """A socket stays in the namespace of the thread that made it."""

        def inside():
            with open(f"/proc/{self._holders['notebook'].pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return function()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inside).result()

    def _make(self, name):
        """A namespace with its own host name. It lasts as long as the `cat` that is in it."""
        hosts, ready = self.folder(name) / "hosts", self.folder(name) / "ready"
        hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        steps = f"hostname {name} && mount --bind {hosts} /etc/hosts && touch {ready} && exec cat"
        words = ["unshare", "--net", "--uts", "--mount", "sh", "-c", steps]
        self._holders[name] = subprocess.Popen(words, stdin=subprocess.PIPE)
        eventually(ready.exists)
        self._ip(name, "link set lo up")

    def _entering(self, machine):
        if machine not in self._holders:
            self._make(machine)
            wire = f"link add name {machine} type veth peer name eth0"
            self._ip("notebook", f"{wire} netns {self._holders[machine].pid}")
            self._ip("notebook", f"link set {machine} master hub up")
            address = f"10.77.0.{len(self._holders)}/24"
            self._ip(machine, f"address add {address} dev eth0", "link set eth0 up")
        spaces = ["--net", "--uts", "--mount", f"--wd={self.folder(machine)}"]
        return ["nsenter", f"--target={self._holders[machine].pid}", *spaces]

    def _ip(self, machine, *commands):
        for command in commands:
            subprocess.run([*self._entering(machine), "ip", *shlex.split(command)], check=True)

    def cut_off(self, machine):
        """Its packets vanish: nothing is closed, and nobody is told."""
        self._ip("notebook", f"link set {machine} nomaster")

    def close(self):
        super().close()
        for holder in self._holders.values():
            holder.communicate()


def machines(folder):
    wanted = not os.environ.get("SHARDVIZ_TEST_LOOPBACK")
    return Namespaces(folder) if wanted and Namespaces.are_possible() else Loopback(folder)
