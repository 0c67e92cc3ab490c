"""The report of what changed between two others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardviz.report.base import Report
from shardviz.report.finding import Finding
from shardviz.report.origin import Origin

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class ComparisonFacts:
    title: str
    unit: str


class Comparison(Report[ComparisonFacts]):
    """What changed between two reports. Each of its `frames` is also an attribute.

    The first frame is the summary; its `before` and `after` columns, if any, are drawn as bars
    named by its other columns. `title` and `unit` ("number", "bytes") say what they count.
    """

    kind = "comparison"
    view = "shardviz.display.comparison_view:ComparisonView"
    facts_type = ComparisonFacts

    def __init__(
        self,
        headline: str,
        frames: Mapping[str, pd.DataFrame],
        origin: Origin,
        *,
        findings: Iterable[Finding] = (),
        title: str = "Before and after",
        unit: str = "number",
    ) -> None:
        super().__init__(ComparisonFacts(title, unit), frames, origin)
        self._stated = headline
        self._found = list(findings)

    def _headline(self) -> str:
        return self._stated

    def _findings(self) -> Iterable[Finding]:
        return self._found

    def __getattr__(self, name: str) -> pd.DataFrame:
        try:
            return self.__dict__["_frames"][name]
        except KeyError:
            raise AttributeError(f"This comparison has no frame {name!r}") from None
