"""Live views of one or more reports, under one rank selector."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from shardviz.display.drawing.scene import RANK_PAGE, Scene, rank_page, tab_titles
from shardviz.display.live.canvas import Canvas
from shardviz.display.live.field import Field, close_all
from shardviz.display.live.pane import Pane
from shardviz.display.records.view import Slider
from shardviz.errors import InputError


class Board(widgets.VBox):
    """With `tabbed`, each report has a tab, and a last tab joins them for the chosen rank.

    Only the open tab is drawn.
    """

    def __init__(self, reports: Sequence[Any], *, tabbed: bool = False) -> None:
        scenes = [Scene.of(report) for report in reports]
        self._rank = 0
        self._selector = Field(Slider("rank", "rank", 0, 0, 1), lambda _, rank: self._choose(rank))
        leading = [] if tabbed or not scenes[0].view.ranks else [self._selector]
        self._panes = [Pane(scene, leading, self._choose, self._fit_selector) for scene in scenes]
        self._pages: list[widgets.Widget] = [*self._panes]
        self._tabs = None
        top = []
        if tabbed:
            self._pages.append(Canvas(self._pick_on_rank_page))
            self._tabs = widgets.ToggleButtons(options=[*tab_titles(scenes), RANK_PAGE])
            self._tabs.observe(lambda _: self._draw(), "index")
            top = [widgets.HBox([self._tabs, self._selector]).add_class("sv-top")]
        super().__init__([*top, *self._pages])
        self.add_class("sv-board")
        self._draw()

    @property
    def rank(self) -> int:
        """The chosen rank. It can be set."""
        return self._rank

    @rank.setter
    def rank(self, rank: int) -> None:
        if rank not in range(self._ranks):
            raise InputError(f"There is no rank {rank!r}: choose from 0 to {self._ranks - 1}.")
        self._choose(rank)

    @property
    def reports(self) -> list[Any]:
        """The reports as they are now shown, with the changes made through the controls."""
        return [pane.scene.view.report for pane in self._panes]

    @property
    def _ranks(self) -> int:
        return max(1, *(pane.scene.view.ranks for pane in self._panes))

    def _choose(self, rank: int) -> None:
        self._rank = min(rank, self._ranks - 1)
        self._draw()

    def _pick_on_rank_page(self, name: str, value: Any) -> None:
        if name == "rank":
            self._choose(int(value))

    def _fit_selector(self) -> None:
        """A control may have changed the size of the world."""
        if self._rank >= self._ranks:
            self._choose(0)
        label = f"rank (of {self._ranks:,})"
        self._selector.show(Slider("rank", label, 0, 0, self._ranks - 1), self._rank)

    def _draw(self) -> None:
        page = self._pages[self._tabs.index if self._tabs else 0]
        if isinstance(page, Pane):
            page.show(page.scene.at_rank(self._rank))
        else:
            page.show(rank_page([pane.scene for pane in self._panes], self._rank))
        for other in self._pages:
            other.layout.display = None if other is page else "none"
        self._fit_selector()

    def close(self) -> None:
        if self.comm is not None:
            for pane in self._panes:
                pane.close()
            close_all(self._selector)
            close_all(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        # ipywidgets cuts the text short, and it is all that a saved notebook keeps.
        return {**super()._repr_mimebundle_(**options), "text/plain": repr(self)}

    def __repr__(self) -> str:
        headlines = "\n".join(report.headline for report in self.reports)
        return f"{headlines}\n(Run this cell in JupyterLab for the live view.)"
