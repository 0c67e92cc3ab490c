"""The token of a listening cluster, and how it reaches the other machines."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

from shardviz.errors import InputError

VARIABLE = "SHARDVIZ_TOKEN"
_SHORTEST = 16

# Removes the file if the notebook is killed.
_JANITOR = """
import os, pathlib, sys, time
while os.getppid() == int(sys.argv[2]):
    time.sleep(0.5)
pathlib.Path(sys.argv[1]).unlink(missing_ok=True)
"""


def token_from_environment() -> str | None:
    token = os.environ.get(VARIABLE, "").strip()
    if 0 < len(token) < _SHORTEST:
        raise InputError(
            f"{VARIABLE} has {len(token)} characters, which can be guessed. Use at least "
            f"{_SHORTEST}, such as the output of `openssl rand -hex 32`."
        )
    return token or None


class TokenFile:
    """A new token, in a file that only the user can read, in the home that machines often share."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(32)
        self.name = f"~/.shardviz-{secrets.token_hex(4)}.token"
        self._path = Path(self.name).expanduser()
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise InputError(
                f"Cannot write the token to {self._path} ({error.strerror}). Set {VARIABLE} to "
                "one long random text, here and on the machines, and no file is needed."
            ) from None
        with open(descriptor, "w") as file:
            file.write(self.token)
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, self._path, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._janitor.kill()
        self._janitor.wait()
