"""Messages over a socket. Large buffers go from memory to the socket and back with no copy."""

import errno
import pickle
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

_HEAD = struct.Struct("!QQ")  # bytes of pickle, number of buffers that follow it
_LARGE = 1 << 16  # below this, a copy costs less than a system call
_MOST_INLINE = 1 << 24  # bytes of such small buffers in one message


class Unreceived(bytes):
    """Stands in a message for a buffer that there was no room for."""


class Channel:
    """One end of a connection whose other end has proved that it holds the token.

    On a blocking socket `send` and `receive` return when they are done. On a non-blocking one they
    do what they can and carry on at the next `flush` or `receive`, so that one thread can serve
    many ranks and still watch the clock. Both raise OSError once the other end is gone.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self._unsent: deque[memoryview] = deque()
        self._unfilled: memoryview
        self._await_message()

    def send(self, message: Any) -> None:
        """Queue a message, and start sending it."""
        large: list[memoryview] = []
        room = _MOST_INLINE

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            nonlocal room
            view = buffer.raw()
            if view.nbytes >= _LARGE or view.nbytes > room:
                large.append(view)
                return False
            room -= view.nbytes
            return True

        body = pickle.dumps(message, protocol=5, buffer_callback=is_small)
        sizes = struct.pack(f"!{len(large)}Q", *map(len, large))
        self._unsent.append(memoryview(_HEAD.pack(len(body), len(large)) + sizes + body))
        self._unsent.extend(large)
        self.flush()

    def post(self, message: Any) -> None:
        """`send`, but leave it to the next `receive` to find that the other end is gone."""
        try:
            self.send(message)
        except OSError as error:
            raise_unless_from_socket(error)

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def flush(self) -> None:
        """Send as much of the queue as the socket takes."""
        while self._unsent:
            try:
                sent = self.socket.send(self._unsent[0])
            except BlockingIOError:
                return
            if sent == len(self._unsent[0]):
                self._unsent.popleft()
            else:
                self._unsent[0] = self._unsent[0][sent:]

    def receive(self, has_room: Callable[[int], bool] = lambda size: True) -> Any:
        """The next message, or None if a non-blocking socket does not hold all of it yet.

        `has_room` is asked once about the bytes of its buffers. Without room they are `Unreceived`.
        """
        while True:
            try:
                count = self.socket.recv_into(self._unfilled)
            except BlockingIOError:
                return None
            if count == 0:
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
            self._unfilled = self._unfilled[count:]
            if self._unfilled:
                continue
            try:
                self._unfilled = memoryview(self._parts.send(has_room))
            except StopIteration as whole:
                self._await_message()
                return whole.value

    def close(self) -> None:
        self._unsent.clear()
        self.socket.close()

    def _await_message(self) -> None:
        self._parts = _parts_of_message()
        self._unfilled = memoryview(next(self._parts))


def raise_unless_from_socket(error: OSError) -> None:
    """A signal handler can raise an OSError too: a program's alarm often raises TimeoutError."""
    if error.errno is None:
        raise error


def _parts_of_message() -> Generator[Any, Callable[[int], bool], Any]:
    """Yield each buffer that the socket must fill, then return the message that they hold."""
    yield (head := bytearray(_HEAD.size))
    length, count = _HEAD.unpack(head)
    has_room = yield (body := bytearray(8 * count + length))
    sizes = struct.unpack_from(f"!{count}Q", body)
    buffers = _allocate(sizes) if has_room(sum(sizes)) else None
    if buffers is None:  # they are read all the same, so that the next message can be
        waste = memoryview(bytearray(1 << 20))
        for left in range(sum(sizes), 0, -len(waste)):
            yield waste[:left]
        buffers = [Unreceived()] * count
    else:
        for buffer in buffers:  # noqa: UP028 - a list's iterator cannot be sent to
            yield buffer
    return pickle.loads(memoryview(body)[8 * count :], buffers=buffers)


def _allocate(sizes: tuple[int, ...]) -> list[Any] | None:
    try:
        return [_buffer(size) for size in sizes]
    except MemoryError:
        return None


def _buffer(size: int) -> Any:
    """Unlike a bytearray's, this memory is not first filled with zeros."""
    if "torch" in sys.modules:
        from shardviz.collectives.tensors import receiving_buffer

        return receiving_buffer(size)
    import numpy as np

    return np.empty(size, np.uint8)


def watch_link(sock: socket.socket, seconds: int) -> None:
    """Have the system fail this socket once the other machine has been silent for so long.

    Only for small messages: a peer that leaves a large one unread would also count as silent.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": 1,
        "TCP_KEEPALIVE": 1,  # macOS's name for the same
        "TCP_KEEPINTVL": 1,
        "TCP_KEEPCNT": seconds,
        "TCP_USER_TIMEOUT": seconds * 1000,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
