"""What each rank receives of an id log."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

import pandas as pd

from shardviz.buckets.model.balance import BALANCED, times
from shardviz.buckets.model.layout import Layout
from shardviz.buckets.report.comparison import compare_loads
from shardviz.buckets.report.facts import BucketFacts
from shardviz.buckets.report.findings import bucket_findings
from shardviz.buckets.report.frames import BucketData
from shardviz.buckets.suggestions import Suggestions, ranked_suggestions
from shardviz.errors import InputError
from shardviz.report import Finding, Origin, Report
from shardviz.text import shorten


class BucketReport(Report[BucketFacts]):
    """The ids that each rank receives, why, and what would be better.

    >>> report = sv.buckets.analyze(sv.datasets.click_log(), sv.datasets.click_tables(), ranks=4)
    >>> report.summary["table"].tolist(), report.imbalance > 3
    (['user_id', 'item_id', 'country'], True)

    `summary` has a row a table: [table, ids, unique_ids, busiest_rank, imbalance, floor,
    out_of_range, negative, missing]. With `loads_only`, no frame has `unique_ids` or `floor`.
    """

    kind = "buckets"
    view = "shardviz.buckets.view.bucket_view:BucketView"
    facts_type = BucketFacts

    @property
    def layout(self) -> Layout:
        """The tables over the world that was asked about."""
        return self._data.layout

    @property
    def imbalance(self) -> float:
        """Max over mean of the ids per rank, in the table where that is worst."""
        return float(self.summary["imbalance"].max())

    @property
    def total_imbalance(self) -> float:
        """Max over mean of the ids per rank, of all tables together."""
        return self._data.total_imbalance

    @property
    def loads(self) -> pd.DataFrame:
        """[table, rank, ids, unique_ids, out_of_range, rows, memory_bytes, output_bytes].

        The bytes are NaN for a table without a `dim`.
        """
        return self._frames["loads"]

    @property
    def buckets(self) -> pd.DataFrame:
        """[table, bucket, rank, ids, unique_ids], of the ids that are within the table's rows."""
        return self._frames["buckets"]

    @property
    def hot_ids(self) -> pd.DataFrame:
        """[table, id, rank, count, share]: each table's 20 most frequent ids."""
        return self._frames["hot_ids"]

    @property
    def traffic(self) -> pd.DataFrame:
        """[source, target, ids]. Past 512 ranks, a row sums the ranks up to the next row's."""
        return self._frames["traffic"]

    @property
    def batches(self) -> pd.DataFrame:
        """[step, ids, slowest_rank, slowest_ids, imbalance], of all tables together."""
        return self._frames["batches"]

    def suggest(self, table: str | None = None) -> Suggestions:
        """Ways to even the load of every table, or of one, as a list with the best first.

        >>> report = sv.buckets.analyze(range(4000), sv.buckets.Table("item", rows=16_000), ranks=4)
        >>> best = report.suggest()[0]
        >>> best.before, best.imbalance < 1.1, best.stock_torchrec
        (4.0, True, True)
        """
        if self.facts.loads_only:
            raise InputError(
                "Suggestions are fitted to the ids' counts, which loads_only=True skips. "
                "Use report.rerun(loads_only=False)."
            )
        names = (
            list(self.layout._routes) if table is None else [self.layout._route(table).table.name]
        )
        known = self._data.candidates
        candidates = {name: known[name] for name in names if name in known}
        bounds = (self.facts.notes[name].held_out_floor for name in candidates)
        lower_bound = max((one for one in bounds if isinstance(one, float)), default=1.0)
        imbalances = self.summary.set_index("table").loc[names, "imbalance"]
        return ranked_suggestions(self.layout.tables, imbalances, candidates, lower_bound)

    @cached_property
    def _data(self) -> BucketData:
        return BucketData(self.facts, self._frames, self.origin.ranks)

    def _headline(self) -> str:
        worst = self._data.worst_first.iloc[0]
        ratio, name = times(worst["imbalance"]), shorten(worst["table"], 60)
        if not self.summary["ids"].any():
            return "The rows hold no ids, so no rank receives any"
        if worst["imbalance"] <= BALANCED:
            which = name if len(self.summary) == 1 else "any table"
            return f"The load is even: no rank receives over {ratio} its share of {which}"
        return f"Rank {worst['busiest_rank']} receives {ratio} its share of {name}"

    def _findings(self) -> Iterable[Finding]:
        return bucket_findings(self._data)

    def _compare(self, other: Self) -> Report:
        origin = other.origin if self.origin == other.origin else Origin(False, other.origin.ranks)
        return compare_loads(self._data, other._data, origin)
