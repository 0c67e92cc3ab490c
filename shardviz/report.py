"""The base of every report."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from shardviz.errors import InputError, unknown

if TYPE_CHECKING:
    import ipywidgets
    import pandas as pd
    import plotly.graph_objects as go

    from shardviz.display import View

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Finding:
    """Something worth knowing: a stable `code`, a `severity`, and the evidence with its cure."""

    code: str
    severity: Severity
    message: str

    def __str__(self) -> str:
        return f"{self.severity} [{self.code}] {self.message}"


@dataclass(frozen=True)
class Origin:
    """Where a report's numbers came from.

    >>> print(Origin(measured=True, ranks=4, backend="gloo"))
    Measured on 4 gloo ranks (cpu)
    >>> print(Origin(measured=False, ranks=4096))
    Computed for 4,096 ranks
    """

    measured: bool
    ranks: int
    backend: str = ""
    device: str = "cpu"

    def __str__(self) -> str:
        noun = "rank" if self.ranks == 1 else "ranks"
        if self.measured:
            return f"Measured on {self.ranks:,} {self.backend} {noun} ({self.device})"
        return f"Computed for {self.ranks:,} {noun}" if self.ranks else "Computed"


@dataclass(frozen=True)
class Source:
    """The call that made a report, `make(**arguments)`. It is never saved."""

    make: Callable[..., Any]
    arguments: Mapping[str, Any]


class Report:
    """A headline, DataFrames and findings, to be shown, saved, compared or run again.

    >>> report = sv.splits.analyze(nodes=range(1000), ranks=4)
    >>> print(report.origin)
    Measured on 4 gloo ranks (cpu)
    >>> report.rerun(test=0.3).totals["test"] > report.totals["test"]
    True

    A subclass keeps its whole state in `_facts` (JSON) and `_frames` (DataFrames), exposes them
    through properties, and writes `_headline` and `_findings`. One that must be cheap to make may
    instead set `origin` and `_source` itself, and define the other two as cached properties.
    """

    kind: ClassVar[str]  # its name in saved files
    view: ClassVar[str]  # "module:Class" of its view, imported when first shown

    _source: Source | None = None

    def __init__(
        self,
        facts: Mapping[str, Any],
        frames: Mapping[str, pd.DataFrame],
        origin: Origin,
        source: Source | None = None,
    ) -> None:
        self._facts = facts
        self._frames = frames
        self.origin = origin
        self._source = source

    def _headline(self) -> str:
        raise NotImplementedError

    def _findings(self) -> Iterable[Finding]:
        return ()

    def _compare(self, other: Self) -> Report:
        raise InputError(f"Reports of the kind {self.kind!r} cannot be compared.")

    @cached_property
    def headline(self) -> str:
        """One sentence that states the result."""
        return self._headline()

    @cached_property
    def findings(self) -> list[Finding]:
        """What is worth knowing, worst first."""
        return sorted(self._findings(), key=lambda finding: SEVERITIES.index(finding.severity))

    @property
    def frames(self) -> dict[str, pd.DataFrame]:
        """Every table of the report, by name."""
        return dict(self._frames)

    @property
    def summary(self) -> pd.DataFrame:
        """The main table, which the command line prints."""
        return next(iter(self._frames.values()))

    def rerun(self, **changes: Any) -> Self:
        """A new report from the same input, with some arguments changed."""
        source = self._require_source("be run again")
        for name in changes.keys() - source.arguments.keys():
            raise unknown("argument", name, source.arguments)
        return source.make(**{**source.arguments, **changes})

    def _require_source(self, purpose: str) -> Source:
        if self._source is None:
            raise InputError(
                f"This report cannot {purpose}: that needs the original data, which a saved "
                "report does not hold. Run the analysis again on the data."
            )
        return self._source

    def compare(self, other: Self) -> Report:
        """What changes from this report to `other`."""
        if getattr(other, "kind", None) != self.kind:
            raise InputError(
                f"Cannot compare {type(self).__name__} with {type(other).__name__}. "
                "Pass another report of the same kind."
            )
        return self._compare(other)

    def _make_view(self) -> View[Any]:
        module, name = self.view.split(":")
        return getattr(importlib.import_module(module), name)(self)

    def figure(self, *, rank: int = 0) -> go.Figure:
        """The charts as one plain plotly figure."""
        from shardviz.display.figure import report_figure

        return report_figure(self, rank)

    def widget(self) -> ipywidgets.VBox:
        """The live view. Its `.rank` is the rank selector's value."""
        from shardviz.display.board import Board

        return Board([self])

    def to_html(self, path: PathLike) -> Path:
        """Write the view as one offline page that keeps its rank selector."""
        from shardviz.display.page import offline_page
        from shardviz.io.output import write_text

        return write_text(path, offline_page([self]))

    def to_json(self) -> str:
        """Everything in the report, as JSON text."""
        frames = {
            name: json.loads(frame.to_json(orient="records", double_precision=15))
            for name, frame in self._frames.items()
        }
        return json.dumps({**self._manifest(), "frames": frames}, default=_plain)

    def to_csv(self, path: PathLike, *, frame: str | None = None) -> None:
        """Write `summary`, or one of `frames`, so that no text can act as a spreadsheet formula."""
        from shardviz.io.export import write_csv

        if frame is not None and frame not in self._frames:
            raise unknown("frame", frame, self._frames)
        write_csv(self.summary if frame is None else self._frames[frame], path)

    def save(self, path: PathLike) -> Path:
        """Write one file that `sv.load` opens, with no ranks and no data."""
        from shardviz.io.archive import write_archive

        manifest = json.loads(json.dumps(self._manifest(), default=_plain))
        return write_archive(path, manifest, self._frames)

    def _manifest(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "headline": self.headline,
            "origin": asdict(self.origin),
            "findings": [asdict(finding) for finding in self.findings],
            "facts": dict(self._facts),
        }

    @classmethod
    def _restore(
        cls, facts: Mapping[str, Any], frames: Mapping[str, pd.DataFrame], origin: Origin
    ) -> Self:
        """Rebuild a saved report. `sv.load` then sets the headline and findings as saved."""
        report = cls.__new__(cls)
        Report.__init__(report, facts, frames, origin)
        return report

    def __repr__(self) -> str:
        return "\n".join([self.headline, f"{self.origin}.", *map(str, self.findings)])

    def _repr_html_(self) -> str:
        from shardviz.display.card import card

        return card(self)


class Comparison(Report):
    """What changed between two reports. Each of its `frames` is also an attribute.

    The first frame is the summary; its `before` and `after` columns, if any, are drawn as bars
    named by its other columns. `title` and `unit` ("number", "bytes") say what they count.
    """

    kind = "comparison"
    view = "shardviz.display.comparison:ComparisonView"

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
        super().__init__({"title": title, "unit": unit}, frames, origin)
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


def _plain(value: Any) -> Any:
    """Turn numpy's scalars and arrays, which slip into facts easily, into JSON values."""
    return value.tolist()
