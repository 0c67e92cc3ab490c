"""On a rank: the folder and `sys.path` that every call starts with, whatever the last one did."""

import contextlib
import os
import sys

_folder: str | None = None
_path: list[str] = []


def remember() -> None:
    """Have calls start where this process is now."""
    global _folder
    with contextlib.suppress(FileNotFoundError):  # it has been removed
        _folder = os.getcwd()
    _path[:] = sys.path


def follow(folder: str, path: list[str]) -> None:
    """Find files and modules where the notebook finds them."""
    os.chdir(folder)
    sys.path[:] = path
    remember()


def restore() -> None:
    sys.path[:] = _path
    if _folder is not None:
        with contextlib.suppress(OSError):  # it has been removed
            os.chdir(_folder)
