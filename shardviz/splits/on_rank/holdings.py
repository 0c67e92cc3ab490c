"""The distinct keys that each rank of the world holds.

The world that is asked about may be larger than the group, so one rank may stand for several
*holders*: a run of neighbouring ranks of that world.
"""

from collections import defaultdict

import torch
from torch import Tensor

from shardviz.collectives import exchange, rank_and_size
from shardviz.collectives.groups import Group
from shardviz.splits.arrays import distinct, joined, order

LEAST_PENDING = 1 << 22


class Holdings:
    """Keys by holder. Repeats are dropped whenever they could outnumber the distinct keys."""

    def __init__(self) -> None:
        self._parts: dict[int, list[Tensor]] = defaultdict(list)
        self._kept = self._pending = 0

    def add(self, keys: Tensor, holders: Tensor | int) -> None:
        if not len(keys):
            return
        if isinstance(holders, int):
            self._parts[holders].append(keys)
        else:
            rows = order((holders - 2**15).short())  # 16 bits sort in linear time
            present, counts = holders[rows].unique_consecutive(return_counts=True)
            for holder, part in zip(
                present.tolist(), keys[rows].split(counts.tolist()), strict=True
            ):
                self._parts[holder].append(part)
        self._pending += len(keys)
        if self._pending > max(LEAST_PENDING, self._kept):
            self._compact()

    def _compact(self) -> None:
        for parts in self._parts.values():
            parts[:] = [distinct(*parts)]
        self._kept, self._pending = sum(len(parts[0]) for parts in self._parts.values()), 0

    def take(self) -> dict[int, Tensor]:
        """Hand over each holder's keys, ascending, in the order of the holders."""
        if self._pending:
            self._compact()
        self._kept = 0
        return {holder: self._parts.pop(holder)[0] for holder in sorted(self._parts)}

    def send_home(self, world_size: int, device: torch.device, group: Group) -> None:
        """On every rank: move each holder's keys to the one rank that stands for it."""
        size = rank_and_size(group)[1]
        held = self.take()
        sizes = torch.tensor([(one, len(keys)) for one, keys in held.items()]).long().view(-1, 2)
        homes = sizes[:, 0] * size // world_size
        counts = torch.zeros(size, dtype=torch.int64).index_add_(0, homes, sizes[:, 1])
        outgoing = joined([held.pop(holder).long() for holder in list(held)], device)
        keys, _ = exchange(outgoing, counts, group)
        del outgoing
        arrived, _ = exchange(sizes, homes.bincount(minlength=size), group)
        for holder, part in zip(
            arrived[:, 0].tolist(), keys.split(arrived[:, 1].tolist()), strict=False
        ):
            self._parts[holder].append(part)
        self._pending = len(keys)
