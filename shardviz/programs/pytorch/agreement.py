"""Ranks check through the store that they are about to issue the same collective.

The first to arrive posts its call, and goes on without waiting, so no program that ran before can
deadlock now. A rank that finds another call posted stops, where it would have hung or aborted.
"""

import time
from collections import Counter

import torch.distributed as dist

from shardviz.errors import RankError
from shardviz.programs.pytorch import internals
from shardviz.programs.pytorch.calls import between, channel_of
from shardviz.programs.pytorch.entries import Channel

_END = "the end of the function"
_TO_ARRIVE = 3.0  # seconds for the other members to get there too, and so be in the report


class Agreement:
    def __init__(self, name: str) -> None:
        self.is_broken = False
        self.keys: list[str] = []  # posted by this rank, and its to remove
        self._name = name
        self._store = internals.store()
        self._made: Counter[Channel | None] = Counter()

    def check(self, channel: Channel | None, signature: str, where: str) -> None:
        if channel and (conflict := self._offer(channel, signature, where)):
            self._stop(channel, signature + where, conflict)
        self._made[channel] += 1

    def check_end(self) -> None:
        """No member may be waiting for this rank in one more call."""
        me = dist.get_rank()
        channels = [channel_of(group) for group in internals.own_groups()]
        others = [rank for rank in range(dist.get_world_size()) if rank != me]
        channels += [between(me, other) for other in others]
        if not self._made[None]:  # or else its receives cannot be counted by sender
            channels += [between(other, me) for other in others]
        conflicts = [(channel, self._offer(channel, _END, "")) for channel in channels]
        for channel, conflict in conflicts:
            if conflict:
                self._stop(channel, _END, conflict)

    def _key(self, channel: Channel) -> str:
        # Groups of one name but other members are made by one call, as for the rows of a mesh.
        first, last = channel.members[0], channel.members[-1]
        return f"{self._name}/{channel.name}/{first}-{last}/{self._made[channel]}"

    def _offer(self, channel: Channel, signature: str, where: str) -> str:
        """What another rank has posted, if that differs."""
        key, mine = self._key(channel), f"{signature}\n{dist.get_rank()}\n{where}"
        posted = self._store.compare_set(key, "", mine).decode()
        self._store.add(f"{key}/here", 1)
        if posted == mine:
            self.keys += [key, f"{key}/here"]
        theirs, rank, their_place = posted.split("\n", 2)
        return "" if theirs == signature else f"rank {rank} to {theirs}{their_place}"

    def _stop(self, channel: Channel, mine: str, conflict: str) -> None:
        self.is_broken = True
        counter, deadline = f"{self._key(channel)}/here", time.monotonic() + _TO_ARRIVE
        while self._store.add(counter, 0) < len(channel.members) and time.monotonic() < deadline:
            time.sleep(0.01)
        me = dist.get_rank()
        raise RankError(f"The ranks part: rank {me} has come to {mine}, and {conflict}.", me)
