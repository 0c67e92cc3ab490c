"""What a rank shows while it works: what it prints, and how far it is.

Descriptors 1 and 2 are one nameless file, which its supervisor holds too. A file, unlike a pipe,
never blocks the writer, and still has the last output of a rank that died. On Linux it is in
memory, so that ranks start and print though the disk is full.
"""

import ctypes
import os
import sys
import tempfile
from typing import IO

from shardviz.errors import RankError

_HEAD, _TAIL = 1 << 16, 1 << 12  # bytes kept from either end of a flood
_MOST_HELD = 1 << 26

_done_here = 0.0


def set_progress(done: float) -> None:
    """On a rank, or inside `working`: say what share of the work is done, from 0 to 1."""
    global _done_here
    _done_here = min(max(float(done), 0.0), 1.0)


def done_here() -> float:
    return _done_here


def nameless_file() -> IO[bytes]:
    """A file that leaves nothing on disk, and that any process only ever adds to."""
    import fcntl

    file: IO[bytes]
    try:
        if hasattr(os, "memfd_create"):
            file = open(os.memfd_create("shardviz"), "r+b", buffering=0)  # noqa: SIM115
        else:
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - the caller closes it
    except OSError as error:
        raise RankError(
            f"Ranks need a temporary file for their output, and none can be made ({error}). "
            "Make room in the temporary folder, or set TMPDIR to another."
        ) from None
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def tail(descriptor: int) -> str:
    """The end of such a file."""
    size = os.fstat(descriptor).st_size
    return os.pread(descriptor, _TAIL, max(0, size - _TAIL)).decode(errors="replace")


def bound(descriptor: int) -> None:
    """Empty such a file if it is flooded while its rank is stuck or between calls."""
    if (size := os.fstat(descriptor).st_size) > _MOST_HELD:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"… up to {size:,} bytes left out\n".encode())


class Capture:
    """Reads back what this process has printed, from Python or from C."""

    def __init__(self) -> None:
        self._file = os.dup(1)
        self._libc = ctypes.CDLL(None)
        self._taken = 0
        self._open_stream()

    def _open_stream(self) -> None:
        self._stream = sys.stdout = sys.stderr = open(  # noqa: SIM115 - lives as long as the rank
            self._file, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False
        )

    def take_lines(self) -> str:
        """The whole lines printed since the last take, with the middle of a flood left out."""
        size = os.lseek(self._file, 0, os.SEEK_END)
        if size < self._taken:  # `bound` has emptied it
            self._taken = 0
        if size - self._taken > _HEAD + _TAIL:
            return self._take_flood(size)
        data = os.pread(self._file, size - self._taken, self._taken)
        data = data[: data.rfind(b"\n") + 1]
        self._taken += len(data)
        return data.decode(errors="replace")

    def take_rest(self) -> str:
        """All that is left at the end of a call."""
        if self._stream.closed:  # by the user's code
            self._open_stream()
        self._stream.flush()
        self._libc.fflush(None)
        size = os.lseek(self._file, 0, os.SEEK_END)
        if size == 0:
            return ""
        if os.pread(self._file, 1, size - 1) != b"\n":
            os.write(self._file, b"\n")
        text = self.take_lines()
        self._empty()
        return text

    def _take_flood(self, size: int) -> str:
        head = os.pread(self._file, _HEAD, self._taken)
        end = os.pread(self._file, _TAIL, size - _TAIL)
        head = head[: head.rfind(b"\n") + 1] or head + b"\n"
        end = end[end.find(b"\n") + 1 : end.rfind(b"\n") + 1]
        gap = f"… {size - self._taken - len(head) - len(end):,} bytes left out\n"
        self._empty()
        return head.decode(errors="replace") + gap + end.decode(errors="replace")

    def _empty(self) -> None:
        os.ftruncate(self._file, 0)
        self._taken = 0
