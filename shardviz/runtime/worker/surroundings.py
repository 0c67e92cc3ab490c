"""On a rank: the place, folder and `sys.path` that each call starts with, whatever came before."""

import contextlib
import os
import sys

from shardviz.runtime.transport.messages import RankInfo

place = RankInfo(0, 1, 0, 1, 0)
_folder: str | None = None
_path: list[str] = []


def settle(info: RankInfo) -> None:
    """Be this rank, where this process is now."""
    global place
    place = info
    _remember()
    restore()


def _remember() -> None:
    """Have calls start where this process is now."""
    global _folder
    with contextlib.suppress(FileNotFoundError):  # it has been removed
        _folder = os.getcwd()
    _path[:] = sys.path


def follow(folder: str, path: list[str]) -> None:
    """Find files and modules where the notebook finds them."""
    os.chdir(folder)
    sys.path[:] = path
    _remember()


def restore() -> None:
    # A script for one process often sets these, and the next group would be made from them.
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.local_size),
    )
    sys.path[:] = _path
    if _folder is not None:
        with contextlib.suppress(OSError):  # it has been removed
            os.chdir(_folder)
