"""Keeps a cluster's ranks started and in one group, and takes calls to them."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from shardviz.errors import InputError, RankError
from shardviz.runtime import faults, recovery, world
from shardviz.runtime.call import TICK, Call
from shardviz.runtime.local import import_path
from shardviz.runtime.packing import Parcel, pack, unpack
from shardviz.runtime.progress import Progress
from shardviz.runtime.roster import Roster, Seat
from shardviz.runtime.stop_button import StopButton
from shardviz.text import name_ranks

START_TIMEOUT = 600.0  # seconds; a cluster's own timeout is for calls, and may be far shorter
_TO_ANSWER = 5.0


class Crew:
    """For one thread at a time. After any fault, the next `call` first mends what is broken."""

    def __init__(self, roster: Roster, device: str) -> None:
        self.roster = roster
        self.device = device
        self.backend = choose_backend(device, [])  # until the ranks say which cards they have
        self._holding_state: dict[int, int] = {}  # rank -> the life that has run a user's call
        self._followed: tuple[str, list[str]] | None = None
        self._has_been_whole = False
        self._progress = Progress("")
        self._button = StopButton()

    def start(self, patience: float | None) -> None:
        """Get every rank ready, waiting so long for their machines."""
        with self._working(f"Starting {len(self.roster.seats):,} ranks"):
            self._mend(patience)

    def restart(self) -> None:
        self._holding_state.clear()
        self.roster.dismiss(self.roster.seats)
        self.start(self._patience(START_TIMEOUT))

    def measure_memory(self) -> dict[int, int]:
        """The bytes that each running rank holds, as far as the supervisors say in time."""
        call, seats = self._look(), self.roster.seats
        self.roster.order("memory", seats)
        call.listen_until(
            lambda: all(s.rank in call.memory for s in seats if s.channel), _TO_ANSWER
        )
        return call.memory

    def call(
        self, requests: list[list[Parcel]], timeout: float | None, label: str, *, own_code: bool
    ) -> list[Any]:
        """Run one request on each rank. In shardviz's `own_code`, bad input stays an InputError."""
        with self._working(label):
            call = self._mend(self._patience(timeout))
            self._report_lost_state()
            asked = dict(zip(self.roster.seats, requests, strict=True))
            self._run(call, asked, timeout, own_code=own_code)
        return _values(call)

    def _patience(self, timeout: float | None) -> float | None:
        """How long a call waits for supervisors. A lost machine does not come back by itself."""
        if self.roster.is_local:
            return START_TIMEOUT
        return 0 if self._has_been_whole else timeout

    def _look(self) -> Call:
        """Take note of whatever has happened since the last call."""
        call = Call(self.roster)
        call.listen(0)
        return call

    @contextlib.contextmanager
    def _working(self, label: str) -> Iterator[None]:
        self._progress, self._button = Progress(label), StopButton()
        with self._button, contextlib.closing(self._progress):
            yield

    def _mend(self, patience: float | None) -> Call:
        """Replace what is missing, and return a call that is ready to be made."""
        if self.roster.is_closed:  # by another thread, while this one waited its turn
            raise InputError("The cluster has been closed. Make a new one with sv.Cluster(...).")
        call = self._look()
        seats = self.roster.seats
        if not all(seat.in_group for seat in seats):
            self._await_supervisors(patience)
            self._has_been_whole = True
            self._start_ranks([seat for seat in seats if seat.channel is None])
            self._form_group()
            call = Call(self.roster)
        if self.roster.is_local:
            self._follow_notebook()
        return call

    def _await_supervisors(self, patience: float | None) -> None:
        roster = self.roster
        if roster.absent:
            roster.summon()

        def missing() -> list[Seat]:
            self._look()
            if roster.absent:
                roster.check_arrivals()
            self._progress.write(roster.take_news())
            return roster.absent

        self._await(missing, patience, roster.explain_absence)

    def _start_ranks(self, seats: list[Seat]) -> None:
        self._followed = None
        self.roster.start(seats)

        def missing() -> list[Seat]:
            if (call := self._look()).has_fault:
                recovery.free_ranks(call, interrupt_now=False)
                raise faults.blame(call)
            return [seat for seat in seats if seat.channel is None]

        self._await(missing, START_TIMEOUT, lambda: "The machine may be overloaded.")

    def _await(
        self, missing: Callable[[], list[Seat]], seconds: float | None, advice: Callable[[], str]
    ) -> None:
        deadline = _deadline(seconds)
        size = len(self.roster.seats)
        while seats := missing():
            if self._button.pressed:
                raise KeyboardInterrupt
            names = name_ranks(seat.rank for seat in seats)
            if time.monotonic() >= deadline:
                after = f" after {seconds:g} seconds" if seconds else ""
                raise RankError(
                    f"{size - len(seats)} of {size} ranks are here{after}; missing: {names}. "
                    + advice(),
                    seats[0].rank if len(seats) == 1 else None,
                )
            if self._progress.is_due:
                self._progress.draw(1 - len(seats) / size, f"waiting for {names}")
            self.roster.arrived.wait(TICK)
            self.roster.arrived.clear()

    def _form_group(self) -> None:
        seats = self.roster.seats
        if any(seat.in_group for seat in seats):
            self._chore(seats, world.leave)
        claimed = self._chore(seats, world.claim_device, self.device)
        for seat, (name, _) in zip(seats, claimed, strict=True):
            seat.device = name
        self.backend = choose_backend(self.device, [card for _, card in claimed])
        (store,) = self._chore(seats[:1], world.host_store)
        self._chore(seats, world.join, store, self.backend, self.roster.is_local)

    def _follow_notebook(self) -> None:
        try:
            here = os.getcwd(), list(sys.path)
        except FileNotFoundError:  # the notebook's folder has been removed
            return
        if here != self._followed:
            self._chore(self.roster.seats, world.follow, here[0], import_path())
            self._followed = here

    def _chore(self, seats: list[Seat], function: Callable[..., Any], *args: Any) -> list[Any]:
        """Run a step of setting up. What the libraries print there is shown only if it fails."""
        call, request = Call(self.roster), [pack((function, args))]
        self._run(call, dict.fromkeys(seats, request), START_TIMEOUT, own_code=True, quiet=True)
        return _values(call)

    def _report_lost_state(self) -> None:
        lives = {seat.rank: seat.life for seat in self.roster.seats}
        if replaced := [rank for rank, life in self._holding_state.items() if lives[rank] != life]:
            whose = "its" if len(replaced) == 1 else "their"
            print(
                f"shardviz: {name_ranks(replaced)} had to be replaced, so {whose} state is gone "
                "(variables, imports and models).",
                file=sys.stderr,
            )
        self._holding_state = lives

    def _run(
        self,
        call: Call,
        requests: dict[Seat, list[Parcel]],
        timeout: float | None,
        *,
        own_code: bool,
        quiet: bool = False,
    ) -> None:
        try:
            for seat, parcels in requests.items():
                call.ask(seat, "call", parcels)
            self._watch(call, _deadline(timeout), quiet)
            error = self._recover(call, timeout, own_code) if call.busy or call.has_fault else None
        except BaseException:
            # Cut off at an unknown point, no channel can be trusted to be between messages.
            self.roster.dismiss(self.roster.seats)
            raise
        if error is not None or not quiet:
            self._progress.write(call.transcript.take_all())
        if error is not None:
            raise error

    def _watch(self, call: Call, deadline: float, quiet: bool) -> None:
        size = len(self.roster.seats)
        while call.busy and not (call.has_fault or self._button.pressed):
            if time.monotonic() > deadline:
                return
            call.listen(TICK)
            if self._progress.is_due:
                if not quiet:
                    self._progress.write(call.transcript.take_due())
                detail = f"{len(call.replies):,} of {size:,} ranks done"
                self._progress.draw(sum(call.done.values()) / size, detail)

    def _recover(self, call: Call, timeout: float | None, own_code: bool) -> BaseException:
        """Free the ranks from a call that did not end well, and return what to raise."""
        if self._button.pressed:
            recovery.free_ranks(call, interrupt_now=True)
            return KeyboardInterrupt()
        if not call.has_fault:
            recovery.collect_stacks(call)
            error = faults.hung(call, timeout or 0)
            recovery.free_ranks(call, interrupt_now=True)
            return error
        if not recovery.all_fail_alike(call):
            recovery.free_ranks(call, interrupt_now=False)
        raised = faults.first_failure(call)
        if own_code and raised is not None and raised[1].bad_input is not None:
            return InputError(raised[1].bad_input)
        return faults.blame(call)


def choose_backend(device: str, cards: list[str]) -> str:
    """NCCL when every rank has a card to itself; it refuses two ranks on one."""
    return "nccl" if device == "cuda" and len(set(cards)) == len(cards) else "gloo"


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def _values(call: Call) -> list[Any]:
    values = []
    for rank in sorted(call.replies):
        try:
            values.append(unpack(call.replies[rank].value or []))
        except Exception as error:
            message = f"What rank {rank} returned cannot be rebuilt here: {error!r}"
            raise RankError(message, rank) from error
    return values
