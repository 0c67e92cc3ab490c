"""The notebook's one open port, where supervisors and ranks call in."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any

from shardviz.runtime import handshake
from shardviz.runtime.wire import Channel

MAX_STRANGERS = 256  # in mid-handshake, beyond the expected callers; then the oldest makes room


class Listener:
    """Accepts connections in the background, and hands on those that prove the token.

    Each handshake has its own thread, so a silent or slow caller holds up nobody.
    """

    def __init__(
        self,
        address: tuple[str, int],
        token: str,
        admit: Callable[[Channel, dict[str, Any]], None],
        expected: int,
    ) -> None:
        family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        self._server = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
        self._server.settimeout(1.0)  # not every system wakes `accept` when the socket is closed
        self.address: tuple[str, int] = self._server.getsockname()[:2]
        self.turned_away = 0
        self._token = token
        self._admit = admit
        self._expected = expected
        self._unproven: list[socket.socket] = []
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="shardviz-listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for sock in [self._server, *self._unproven]:
            _hang_up(sock)
        self._server.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                sock, _ = self._server.accept()
            except TimeoutError:
                continue
            except OSError:  # closed, or out of descriptors for now
                self._closed.wait(0.1)
                continue
            self._unproven.append(sock)
            for oldest in self._unproven[: -(self._expected + MAX_STRANGERS)]:
                _hang_up(oldest)
            threading.Thread(target=self._greet, args=(sock,), daemon=True).start()

    def _greet(self, sock: socket.socket) -> None:
        try:
            channel, hello = handshake.accept(sock, self._token)
        except (OSError, handshake.WrongToken):
            self.turned_away += 1
            sock.close()
            return
        finally:
            self._unproven.remove(sock)
        sock.setblocking(False)
        try:
            self._admit(channel, hello)
        except OSError:
            channel.close()


def _hang_up(sock: socket.socket) -> None:
    """Wake the thread that waits on this socket."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
