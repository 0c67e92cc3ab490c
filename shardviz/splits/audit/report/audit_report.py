"""The outcome of checking splits that were made elsewhere."""

from collections.abc import Iterable
from typing import Self

import pandas as pd

from shardviz.report import Comparison, Finding, Report
from shardviz.splits.audit.model import AuditCheck
from shardviz.splits.audit.report.facts import CHECKS, AuditFacts
from shardviz.splits.audit.report.findings import audit_findings
from shardviz.splits.audit.report.frames import totals_by_split
from shardviz.text import counted, listed, shorten


class AuditReport(Report[AuditFacts]):
    """What leaks between splits, with the offending ids.

    >>> report = sv.splits.audit({"train": [0, 1, 2], "test": [2, 3]}, nodes=6)
    >>> report.headline
    'Leak: 1 of 4 nodes is in more than one split'
    >>> report.conflicts["node"].tolist(), report.unassigned["node"].tolist()
    ([2], [4, 5])

    *Items* are the splits' nodes or edges. Every frame has a `type` column: a node type, an edge
    type as "user__buys__item", or else "node" or "edge".
    """

    kind = "audit"
    view = "shardviz.splits.audit.view:AuditView"
    facts_type = AuditFacts

    @property
    def totals(self) -> dict[str, int]:
        """Distinct items in each split. One in conflict counts in each of its splits."""
        return totals_by_split(self.facts, self.summary)

    @property
    def conflict_count(self) -> int:
        """Distinct items that are in more than one split."""
        return self.facts.found("conflicts")

    @property
    def conflicts(self) -> pd.DataFrame:
        """[type, node, ranks, splits]: a row a node, which `ranks[i]` has in `splits[i]`.

        For edges, [type, src, dst, ranks, splits, reversed]; `reversed` marks an edge that is in
        another split only the other way round.
        """
        return self._frames["conflicts"]

    @property
    def overlaps(self) -> pd.DataFrame:
        """[type, splits, items]: how many items each set of splits has in common."""
        return self._frames["overlaps"]

    @property
    def counts(self) -> pd.DataFrame:
        """[type, rank, split, items, rows]: `items` are distinct, and `rows` count repeats."""
        return self._frames["counts"]

    @property
    def unassigned(self) -> pd.DataFrame:
        """[type, node]: the graph's nodes that are in no split."""
        return self._frames["unassigned"]

    @property
    def false_negatives(self) -> pd.DataFrame:
        """[type, src, dst, ranks, splits]: negative edges that are real edges."""
        return self._frames["false_negatives"]

    @property
    def exposed(self) -> pd.DataFrame:
        """[type, src, dst, ranks, splits]: held-out edges in their own split's `edge_index`."""
        return self._frames["exposed"]

    @property
    def classes(self) -> pd.DataFrame:
        """[type, label, split, nodes]; empty without labels."""
        return self._frames["classes"]

    def _headline(self) -> str:
        item, total = self.facts.item, sum(one.items for one in self.facts.types.values())
        if not total:
            return "The splits are empty"
        leaks: dict[AuditCheck, str] = {
            "conflicts": "in more than one split",
            "exposed": "held out, yet in edge_index",
        }
        for check, where in leaks.items():
            if count := self.facts.found(check):
                verb = "is" if count == 1 else "are"
                return f"Leak: {count:,} of {counted(total, item)} {verb} {where}"
        sizes = listed((f"{count:,} {shorten(name)}" for name, count in self.totals.items()), 4)
        return f"Each of {counted(total, item)} is in one split ({sizes})"

    def _findings(self) -> Iterable[Finding]:
        return audit_findings(self.facts, self.frames)

    def _compare(self, other: Self) -> Report:
        names = [check.replace("_", " ") for check in CHECKS]
        before, after = (
            [report.facts.found(check) for check in CHECKS] for report in (self, other)
        )
        checks = pd.DataFrame({"check": names, "before": before, "after": after})
        sizes = pd.DataFrame({"before": self.totals, "after": other.totals}).fillna(0).astype(int)
        tables = {"checks": checks, "totals": sizes.rename_axis("split").reset_index()}
        headline = f"Conflicts go from {before[0]:,} to {after[0]:,}"
        return Comparison(headline, tables, other.origin, title="Offending nodes or edges")
