"""One call on a cluster: the requests going out, and all that is heard until it ends."""

import contextlib
import selectors
import time
from collections.abc import Callable, Iterable
from typing import Any

from shardviz.runtime.messages import Exit, Frame, Memory, Reply, Stacks, Update
from shardviz.runtime.roster import Roster, Seat, by_supervisor
from shardviz.runtime.transcript import Transcript
from shardviz.runtime.wire import Channel, raise_unless_from_socket

TICK = 0.05  # seconds between looks at the clock and the stop button
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Call:
    """Listens to every rank and supervisor at once, and blocks on none of them."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.transcript = Transcript(len(roster.seats))
        self.replies: dict[int, Reply] = {}  # each rank's first, in order of arrival
        self.done: dict[int, float] = {}  # how far each rank says it is
        self.exits: dict[int, Exit] = {}
        self.lost: dict[Seat, str] = {}  # whose supervisor went silent, and on which host
        self.dropped: list[Seat] = []  # whose own connection closed; an Exit will say why
        self.stacks: dict[int, list[Frame]] = {}
        self.memory: dict[int, int] = {}
        self.has_fault = False
        self._owed: dict[Seat, int] = {}  # replies still to come
        self._selector = selectors.PollSelector()
        for supervisor in by_supervisor(roster.seats):
            self._watch(supervisor, None)
        for seat in roster.seats:
            if seat.channel is not None:
                self._watch(seat.channel, seat)

    @property
    def busy(self) -> list[Seat]:
        """The live ranks that owe a reply."""
        return list(self._owed)

    def ask(self, seat: Seat, kind: str, parcels: Any = None) -> None:
        if (channel := seat.channel) is None:
            return
        self._owed[seat] = self._owed.get(seat, 0) + 1
        channel.post((kind, parcels))
        if channel.is_sending:
            self._selector.modify(channel.socket, _READ | _WRITE, (channel, seat))

    def listen(self, seconds: float) -> None:
        """Take in what has arrived, waiting at most so long for the first of it."""
        for key, events in self._selector.select(seconds):
            channel, seat = key.data
            if channel.socket.fileno() < 0:  # closed by an earlier event of this round
                continue
            try:
                if events & _WRITE:
                    channel.flush()
                    if not channel.is_sending:
                        self._selector.modify(channel.socket, _READ, key.data)
                message = channel.receive() if events & _READ else None
            except OSError as error:
                raise_unless_from_socket(error)
                self._hear_silence(channel, seat)
            else:
                self._hear(message, seat)

    def listen_until(self, is_over: Callable[[], Any], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_over() and (left := deadline - time.monotonic()) > 0:
            self.listen(min(left, TICK))

    def dismiss(self, seats: list[Seat]) -> None:
        """End these ranks' processes."""
        self._unwatch(seats)
        self.roster.dismiss(seats)

    def _watch(self, channel: Channel, seat: Seat | None) -> None:
        events = _READ | _WRITE if channel.is_sending else _READ
        self._selector.register(channel.socket, events, (channel, seat))

    def _unwatch(self, seats: Iterable[Seat]) -> None:
        for seat in seats:
            self._owed.pop(seat, None)
            if seat.channel is not None:
                with contextlib.suppress(KeyError):  # it called in after this call began
                    self._selector.unregister(seat.channel.socket)

    def _hear(self, message: Any, seat: Seat | None) -> None:
        if isinstance(message, Reply) and seat is not None:
            self._hear_reply(message, seat)
        elif isinstance(message, Update) and seat is not None:
            self.transcript.add(seat.rank, message.printed)
            self.done[seat.rank] = message.done
        elif isinstance(message, Stacks):
            self.stacks.update(message.by_rank)
        elif isinstance(message, Memory):
            self.memory.update(message.by_rank)
        elif isinstance(message, Exit):
            self._hear_exit(message, self.roster.seats[message.rank])

    def _hear_reply(self, reply: Reply, seat: Seat) -> None:
        self.transcript.add(seat.rank, reply.printed)
        self.replies.setdefault(seat.rank, reply)
        self.done[seat.rank] = 1.0
        seat.in_group, seat.gpu_memory = reply.in_group, reply.gpu_memory
        self.has_fault |= reply.failure is not None
        self._owed[seat] -= 1
        if not self._owed[seat]:
            del self._owed[seat]

    def _hear_exit(self, notice: Exit, seat: Seat) -> None:
        if notice.life == seat.life:
            self.exits[seat.rank] = notice
            self.has_fault = True
            self._unwatch([seat])
            self.roster.vacate(seat)

    def _hear_silence(self, channel: Channel, seat: Seat | None) -> None:
        self.has_fault = True
        if seat is None:
            self._selector.unregister(channel.socket)
            seats = by_supervisor(self.roster.seats)[channel]
            self.lost.update({seat: seat.host for seat in seats})
            self._unwatch(seats)
            self.roster.lose(channel)
        else:
            self._unwatch([seat])
            self.dropped.append(seat)
            channel.close()
            seat.channel, seat.in_group = None, False
