"""What a subject writes in order to be shown: a view, and the controls that it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from shardviz.display.records.marks import Block


@dataclass(frozen=True)
class Control:
    """`name` is its key in the state, and `value` what it holds until the user changes it.

    One that `reruns` makes a new report (see `View.changes`), so its `value` must come from the
    report. It is disabled, with the reason, on a loaded report.
    """

    name: str
    label: str
    value: Any
    _: KW_ONLY
    reruns: bool = False

    def accepts(self, value: Any) -> bool:
        return True


@dataclass(frozen=True)
class Choice(Control):
    """One of `options`, a mapping from label to value: buttons if few and short, else a menu."""

    options: Mapping[str, Any]

    def accepts(self, value: Any) -> bool:
        return value in self.options.values()


@dataclass(frozen=True)
class Slider(Control):
    """A number from `least` to `most`; a whole one if `step` is an int."""

    least: float
    most: float
    step: float = 1

    def accepts(self, value: Any) -> bool:
        return bool(self.least <= value <= self.most)


@dataclass(frozen=True, kw_only=True)
class Entry(Control):
    """A line of text, taken on Enter. The view raises `InputError` for a bad one."""

    placeholder: str = ""
    width: int = 160  # pixels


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

        Refused entries are tried again with the next edit, since two may only be valid together.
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
