"""What a subject writes in order to be shown."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from shardviz.display.controls import Control
from shardviz.display.marks import Block

# The value of each control by name, and "rank".
State = Mapping[str, Any]
Shown = TypeVar("Shown")


class View(Generic[Shown]):
    """Turns one report into blocks. It lives as long as the report is shown, so it may cache."""

    title = "Report"  # its tab in a dashboard

    def __init__(self, report: Shown) -> None:
        self.report = report

    @property
    def ranks(self) -> int:
        """How many ranks the selector offers; 0 for a report that has none."""
        report: Any = self.report
        return report.origin.ranks

    def controls(self, state: State) -> Sequence[Control]:
        """The controls beside the rank selector. `state` may lack any name but "rank"."""
        return ()

    def changes(self, edits: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments of `report.rerun` for the user's edits to controls that rerun.

        Edits that were refused come again with the next, since two may only be valid together.
        """
        return edits

    def blocks(self, state: State) -> Sequence[Block]:
        """The picture, most telling block first. An `InputError` appears beside the control."""
        raise NotImplementedError

    def card(self) -> Sequence[Block]:
        """The static card: a block or two. Of a panel, it draws only `Bars` and `Guide`."""
        raise NotImplementedError

    def rank_page(self, rank: int) -> Sequence[Block]:
        """What this one rank holds, for the dashboard's page that joins all reports."""
        return ()

    def notable_ranks(self) -> Sequence[int]:
        """The ranks that an offline page must keep when it cannot keep all, first things first."""
        return ()
