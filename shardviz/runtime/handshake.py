"""How the notebook and a rank prove to each other that they hold the token, without sending it.

Each side signs both sides' fresh random numbers together with its own role, so a proof can be
neither replayed nor reflected. Only fixed-size raw bytes are read until both proofs are good.
"""

import hmac
import secrets
import socket
from typing import Any

from shardviz.errors import ShardvizError
from shardviz.runtime.wire import Channel

PATIENCE = 30.0  # seconds that either side may stay silent during the handshake
_GREETING = b"shardviz"
_SIZE = 32  # of a random number, and of a proof


class WrongToken(ShardvizError):
    """The other end does not hold the same token."""


def connect(address: tuple[str, int], token: str, hello: dict[str, Any]) -> Channel:
    """Connect to the notebook and, once each side has proved itself, say who is calling."""
    sock = socket.create_connection(address, timeout=PATIENCE)
    try:
        channel = Channel(sock)
        _prove_to_notebook(sock, token)
        sock.settimeout(None)
        channel.send(hello)
    except BaseException:
        sock.close()
        raise
    return channel


def accept(sock: socket.socket, token: str) -> tuple[Channel, dict[str, Any]]:
    """The notebook's side: the caller's channel and its hello, if it holds the token."""
    sock.settimeout(PATIENCE)
    ours = secrets.token_bytes(_SIZE)
    sock.sendall(_GREETING + ours)
    theirs, proof = _read(sock, _SIZE), _read(sock, _SIZE)
    if not hmac.compare_digest(proof, _proof(token, b"rank", ours, theirs)):
        raise WrongToken("The caller does not hold the token.")
    sock.sendall(_proof(token, b"notebook", ours, theirs))
    channel = Channel(sock)
    return channel, channel.receive()


def _prove_to_notebook(sock: socket.socket, token: str) -> None:
    if _read(sock, len(_GREETING)) != _GREETING:
        raise WrongToken("What listens there is not a shardviz cluster.")
    theirs, ours = _read(sock, _SIZE), secrets.token_bytes(_SIZE)
    sock.sendall(ours + _proof(token, b"rank", theirs, ours))
    if not hmac.compare_digest(_read(sock, _SIZE), _proof(token, b"notebook", theirs, ours)):
        raise WrongToken("What listens there does not hold the token.")


def _proof(token: str, role: bytes, notebook_number: bytes, rank_number: bytes) -> bytes:
    return hmac.digest(token.encode(), role + notebook_number + rank_number, "sha256")


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = sock.recv(size - len(data))
        if not part:
            raise WrongToken("The other end hung up, as it does when the tokens differ.")
        data += part
    return data
