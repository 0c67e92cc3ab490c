"""The controls that a view can ask for."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any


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
