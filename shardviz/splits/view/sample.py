"""One node type of a report, arranged for drawing."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from heapq import nsmallest
from typing import Any, NamedTuple

import numpy as np

from shardviz.errors import InputError
from shardviz.splits.model.rule import HASH_END, SPLITS
from shardviz.splits.report import SplitReport
from shardviz.splits.report.findings import noun
from shardviz.splits.report.lookup import members_of
from shardviz.text import shorten

MOST_EXAMPLES = 6


class Claim(NamedTuple):
    rank: int
    split: str
    place: float  # along the hash line, from 0 to 1


def is_leak(claims: list[Claim]) -> bool:
    return len({claim.split for claim in claims}) > 1


class NodeSample:
    """The type must have nodes."""

    def __init__(self, report: SplitReport, node_type: str) -> None:
        self.report, self.type, self.noun = report, node_type, noun(node_type)
        self.about = report.facts.types[node_type]
        counts = report.counts[report.counts["type"] == node_type]
        self.counts = {split: counts[split].to_numpy() for split in SPLITS}
        self.holders = np.flatnonzero(sum(self.counts.values()))
        self._start, self._length = self._line()
        self.windows = [tuple(map(self.place, one or ())) for one in self.about.windows]

    def _line(self) -> tuple[int, int]:
        """The hash at 0% and the hashes in 100%, so that thresholds fall on their fractions."""
        assert self.about.extent is not None
        method, (least, greatest) = self.report.facts.method, self.about.extent
        if method == "stable":
            return 0, HASH_END
        return least, max(1, greatest if method == "gigl" and least >= 0 else greatest - least)

    def place(self, hashed: int) -> float:
        return (hashed - self._start) / self._length

    @cached_property
    def thresholds(self) -> np.ndarray:
        """By rank, where val and test begin: infinite if they never do, NaN if unknown."""
        thresholds = np.full((self.report.origin.ranks, 2), np.nan)
        rows = self.report.thresholds[self.report.thresholds["type"] == self.type]
        for index, name in enumerate(("val_hash", "test_hash")):
            hashes = rows[name].to_numpy(object, na_value=None)
            early = 0.5 / self._length  # so that the first node of a split lies inside it
            places = [np.inf if one is None else self.place(one) - early for one in hashes]
            thresholds[rows["rank"], index] = places
        return thresholds

    @cached_property
    def claims(self) -> dict[Any, list[Claim]]:
        """Every rank's word on each sampled node, in the order of the nodes' hashes."""
        rows = members_of(self.report.facts, self.report.members, self.type).sort_values(
            "hash", kind="stable"
        )
        claims: dict[Any, list[Claim]] = {}
        columns = (rows[name].tolist() for name in ("node", "rank", "split", "hash"))
        for node, rank, split, hashed in zip(*columns, strict=True):
            claims.setdefault(node, []).append(Claim(rank, split, self.place(hashed)))
        return claims

    @cached_property
    def _by_rank(self) -> dict[int, list[Any]]:
        nodes = defaultdict(list)
        for node, claims in self.claims.items():
            for claim in claims:
                nodes[claim.rank].append(node)
        return nodes

    def between(self, ranks: Sequence[int], low: float, high: float, most: int) -> list[Any]:
        """Up to `most` of the ranks' nodes on a stretch of the line, none hiding another."""
        own = (node for rank in ranks for node in self._by_rank[rank])
        chosen: dict[int, Any] = {}
        for node in dict.fromkeys([*self.examples, *own]):
            claims = self.claims[node]
            if low <= claims[0].place <= high and any(claim.rank in ranks for claim in claims):
                chosen.setdefault(int((claims[0].place - low) / (high - low) * most), node)
        return list(chosen.values())

    @cached_property
    def examples(self) -> list[Any]:
        """The nodes in focus, then leaks, then shared nodes that are nearest to a threshold."""
        seeds = [node for name, node in self.report.facts.seeds if name == self.type]
        middles = [sum(window) / 2 for window in self.windows if window] or [0]

        def dullness(node: Any) -> tuple[bool, float]:
            claims = self.claims[node]
            return not is_leak(claims), min(abs(claims[0].place - one) for one in middles)

        shared = (node for node, claims in self.claims.items() if len(claims) > 1)
        nodes = dict.fromkeys(seeds + nsmallest(MOST_EXAMPLES, shared, key=dullness))
        return [node for node in nodes if node in self.claims][:MOST_EXAMPLES]

    def parsed(self, text: str) -> Any:
        """An id as the user typed it."""
        form = self.about.form
        if form == "string":
            return text
        digits = text.replace(",", "").removeprefix("-")
        limits = np.iinfo(form)
        if digits.isdecimal() and len(digits) <= 20:
            node = int(text.replace(",", ""))
            if limits.min <= node <= limits.max:
                return node
        raise InputError(f"{shorten(text)!r} is no {self.noun} id. Type a whole number ({form}).")
