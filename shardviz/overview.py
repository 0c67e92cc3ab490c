"""Several reports side by side."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardviz.errors import InputError
from shardviz.report import PathLike, Report

if TYPE_CHECKING:
    import ipywidgets


class Dashboard:
    """Reports in tabs, under one rank selector. Shown in a cell, it is live."""

    def __init__(self, reports: tuple[Report, ...]) -> None:
        self.reports = reports

    def widget(self) -> ipywidgets.VBox:
        """A new live view. Its `.rank` is the shared selector's value."""
        from shardviz.display.live.board import Board

        return Board(self.reports, tabbed=True)

    def to_html(self, path: PathLike) -> Path:
        """Write one offline page with the same tabs and rank selector."""
        from shardviz.display.static.page import offline_page
        from shardviz.io.output import write_text

        return write_text(path, offline_page(self.reports, tabbed=True))

    @cached_property
    def _shown(self) -> ipywidgets.VBox:
        return self.widget()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return self._shown._repr_mimebundle_(**options)

    def __repr__(self) -> str:
        return "\n".join(report.headline for report in self.reports)


def dashboard(*reports: Report) -> Dashboard:
    """A tab for each report, and one that puts together all that landed on the chosen rank.

    >>> plan = sv.axes.reshard_plan((8, 8), ("x", None), (None, "x"), mesh={"x": 4})
    >>> board = sv.dashboard(plan, sv.splits.analyze(nodes=range(1000), ranks=4)).widget()
    >>> board.rank = 3
    >>> board.close()
    """
    if not reports:
        raise InputError("A dashboard needs at least one report: sv.dashboard(plan, loads).")
    for report in reports:
        if not isinstance(report, Report):
            fix = "Unpack it: sv.dashboard(*reports)." if isinstance(report, list | tuple) else ""
            raise InputError(
                f"A dashboard takes reports, not a {type(report).__name__}. {fix}".strip()
            )
    return Dashboard(reports)
