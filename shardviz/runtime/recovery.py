"""Getting the ranks back after a fault, with their variables wherever that can be done."""

from shardviz.runtime.call import Call
from shardviz.runtime.roster import Seat

# Seconds that the other ranks get at each step. Together they keep a fault under two seconds.
TO_FAIL_ALIKE = 0.2
TO_BE_FREED = 0.3
TO_BE_INTERRUPTED = 0.7
_TO_SHOW_STACKS = 4.0


def collect_stacks(call: Call) -> None:
    """Find out where the busy ranks are."""
    call.roster.order("stacks", call.busy)
    call.listen_until(lambda: all(s.rank in call.stacks for s in call.busy), _TO_SHOW_STACKS)


def all_fail_alike(call: Call) -> bool:
    """Whether every rank raises at the same place, as on a typing mistake.

    They are then still in step, and their group and whatever was built on it can be kept.
    """

    def places() -> set[object]:
        failures = [reply.failure for reply in call.replies.values()]
        return {tuple(f.chain[-1].frames) if f and not f.is_follow_on else None for f in failures}

    def differ() -> bool:
        return (
            bool(call.exits or call.lost or call.dropped) or places() > {None} or len(places()) > 1
        )

    call.listen_until(lambda: not call.busy or differ(), TO_FAIL_ALIKE)
    everyone = len(call.replies) == len(call.roster.seats)
    return everyone and not differ() and places() != {None}


def free_ranks(call: Call, *, interrupt_now: bool) -> None:
    """Bring every rank out of its call and its group, and end those that do not come."""
    roster = call.roster
    if interrupt_now:
        roster.order("interrupt", call.busy)
    # A rank that leaves closes its sockets, which frees the next one from its collective.
    for seat in roster.seats:
        call.ask(seat, "leave")
    call.listen_until(lambda: not call.busy and not _unexplained(call), TO_BE_FREED)
    roster.order("interrupt", call.busy)
    call.listen_until(lambda: not call.busy and not _unexplained(call), TO_BE_INTERRUPTED)
    call.dismiss(call.busy + _unexplained(call))


def _unexplained(call: Call) -> list[Seat]:
    """The ranks that have gone, and whose supervisor has yet to say how."""
    return [s for s in call.dropped if s.rank not in call.exits and s not in call.lost]
