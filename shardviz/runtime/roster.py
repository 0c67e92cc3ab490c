"""Who holds each rank of a cluster, as the notebook knows it."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardviz.runtime.listener import Listener
from shardviz.runtime.messages import Place
from shardviz.runtime.wire import Channel

_FAREWELL = 5.0  # seconds for supervisors to end their ranks


@dataclass(eq=False)
class Seat:
    """One rank number, and the process that holds it now. Seats outlive processes."""

    rank: int
    supervisor: Channel | None = None  # None until its machine joins, and after it is lost
    channel: Channel | None = None  # None until its process has called in, and after it is gone
    host: str = ""
    device: str = ""
    pid: int = 0
    local_rank: int = 0
    local_size: int = 1
    life: int = 0
    in_group: bool = False
    gpu_memory: int | None = None


class Roster:
    """The seats, and the port where their holders call in. A subclass finds the supervisors."""

    is_local: bool

    def __init__(self, size: int, host: str, port: int, token: str | None = None) -> None:
        self.seats = [Seat(rank) for rank in range(size)]
        self.token = token or secrets.token_hex(32)
        self.arrived = threading.Event()
        self._lock = threading.RLock()  # the listener's threads fill seats
        self.is_closed = False
        self.listener = Listener((host, port), self.token, self._admit, size)

    def summon(self) -> None:
        """Do what can be done from here to get the missing supervisors."""
        raise NotImplementedError

    def check_arrivals(self) -> None:
        """Raise if the missing supervisors are known not to be coming."""
        raise NotImplementedError

    def take_news(self) -> str:
        """Lines about who has joined since this was last asked."""
        return ""

    def explain_absence(self) -> str:
        """What to do about ranks without a supervisor."""
        raise NotImplementedError

    def seat_supervisor(self, channel: Channel, hello: dict[str, Any]) -> None:
        """Give a supervisor that has called in its seats, or turn it away."""
        raise NotImplementedError

    def _admit(self, channel: Channel, hello: dict[str, Any]) -> None:
        with self._lock:
            if self.is_closed:
                channel.close()
            elif hello["role"] == "supervisor":
                self.seat_supervisor(channel, hello)
            elif (seat := self.seats[hello["rank"]]).life == hello["life"]:
                seat.pid, seat.channel = hello["pid"], channel
            else:
                channel.close()
        self.arrived.set()

    @property
    def absent(self) -> list[Seat]:
        """The seats that have no supervisor."""
        return [seat for seat in self.seats if seat.supervisor is None]

    def start(self, seats: list[Seat]) -> None:
        """Have new processes started for these seats."""
        for supervisor, held in by_supervisor(seats).items():
            for seat in held:
                self.vacate(seat)
            size = len(self.seats)
            places = [Place(s.rank, size, s.local_rank, s.local_size, s.life) for s in held]
            supervisor.post(("start", places))

    def order(self, what: str, seats: Iterable[Seat]) -> None:
        """Give these seats' supervisors one of the orders that `messages` lists."""
        for supervisor, held in by_supervisor(seats).items():
            supervisor.post((what, [seat.rank for seat in held]))

    def dismiss(self, seats: list[Seat]) -> None:
        """End these seats' processes."""
        self.order("kill", seats)
        for seat in seats:
            self.vacate(seat)

    def vacate(self, seat: Seat) -> None:
        """Forget a seat's process. Whatever is still heard of it is ignored."""
        with self._lock:
            if seat.channel is not None:
                seat.channel.close()
            seat.channel, seat.in_group = None, False
            seat.life += 1

    def lose(self, supervisor: Channel) -> None:
        """Forget a supervisor whose connection has failed, and its ranks."""
        with self._lock:
            seats = [seat for seat in self.seats if seat.supervisor is supervisor]
            for seat in seats:
                self.vacate(seat)
                seat.supervisor, seat.host = None, ""
        supervisor.close()

    def close(self) -> None:
        """End every rank, and wait until their supervisors have seen to it."""
        with self._lock:
            self.is_closed = True
        self.listener.close()
        supervisors = list(by_supervisor(self.seats))
        for supervisor in supervisors:
            with contextlib.suppress(OSError):
                supervisor.socket.shutdown(socket.SHUT_WR)
        patience = _FAREWELL
        for supervisor in supervisors:
            try:
                supervisor.socket.settimeout(patience)
                while supervisor.socket.recv(1 << 16):
                    pass
            except OSError:
                patience = 0.01
            self.lose(supervisor)


def by_supervisor(seats: Iterable[Seat]) -> dict[Channel, list[Seat]]:
    groups: dict[Channel, list[Seat]] = {}
    for seat in seats:
        if seat.supervisor is not None:
            groups.setdefault(seat.supervisor, []).append(seat)
    return groups
