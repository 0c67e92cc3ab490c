"""One report as widgets: headline, controls and picture."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from shardviz.display import markup
from shardviz.display.drawing import captions
from shardviz.display.drawing.scene import Scene
from shardviz.display.live.canvas import Canvas
from shardviz.display.live.edits import Refused, edited
from shardviz.display.live.field import Field, close_all, input_class
from shardviz.display.records.view import Control, Entry
from shardviz.errors import ShardvizError

NEEDS_DATA = "Greyed controls need the original data, which a saved report does not hold."
STOPPED = "Stopped, so nothing has changed."


class Pane(widgets.VBox):
    """`leading` fields stand before the view's own; `on_redraw` follows each change by the user."""

    def __init__(
        self,
        scene: Scene,
        leading: Sequence[Field],
        on_rank: Callable[[int], None],
        on_redraw: Callable[[], None],
    ) -> None:
        self.scene = scene
        self.fields: dict[str, Field] = {}
        self.canvas = Canvas(self._pick)
        self._headline = widgets.HTML()
        self._controls = widgets.HBox().add_class("sv-controls")
        self._needs_data = widgets.HTML(
            markup.styled("div", "font-size:12px", markup.faint(NEEDS_DATA))
        )
        self._leading, self._on_rank, self._on_redraw = leading, on_rank, on_redraw
        self._refused: Refused = {}
        super().__init__([self._headline, self._controls, self.canvas])

    def show(self, scene: Scene) -> None:
        self.canvas.show(scene.blocks)  # first, as this is what can fail
        self.scene = scene
        self._headline.value = captions.headline(scene.view.report)
        loaded = scene.view.report._invocation is None
        for name in self.fields.keys() - {control.name for control in scene.controls}:
            close_all(self.fields.pop(name))
        row = [*self._leading]
        for control in scene.controls:
            row.append(self._field(control))
            refused = self._refused.get(control.name)
            value = refused.text if refused else scene.state[control.name]
            row[-1].show(control, value, disabled=control.reruns and loaded)
            row[-1].say(refused.message if refused else "", refused=bool(refused))
        if loaded and any(control.reruns for control in scene.controls):
            row.append(self._needs_data)
        self._controls.children = row
        self._controls.layout.visibility = None if row else "hidden"

    def _field(self, control: Control) -> Field:
        field = self.fields.get(control.name)
        if field is not None and type(field.input) is input_class(control):
            return field
        if field is not None:
            close_all(field)
        self.fields[control.name] = Field(control, self._change)
        return self.fields[control.name]

    def _pick(self, name: str, value: Any) -> None:
        if name == "rank":
            self._on_rank(int(value))
        elif name in self.fields:
            field = self.fields[name]
            value = str(value) if isinstance(field.control, Entry) else value
            if field.control.accepts(value) and not field.input.disabled:
                field.input.value = value

    def _change(self, name: str, value: Any) -> None:
        """Whatever happens, the controls end up showing what the picture does, or say why not."""
        field, before = self.fields[name], (self.scene, self._refused)
        try:
            scene, self._refused = self._edited(field, value)
            self.show(scene)
        except (Exception, KeyboardInterrupt) as error:  # ipywidgets would swallow either
            scene, refused = before
            self._refused = {other: one for other, one in refused.items() if other != name}
            self.show(scene)
            stopped = isinstance(error, KeyboardInterrupt)
            self.fields[name].say(STOPPED if stopped else explained(error), refused=not stopped)
        self._on_redraw()

    def _edited(self, field: Field, value: Any) -> tuple[Scene, Refused]:
        if field.control.reruns:
            field.say("Working…")
            self.add_class("sv-busy")
        try:
            scene, refused = edited(self.scene, self._refused, field.control, value)
            scene.blocks  # noqa: B018  (drawing is part of the work)
            return scene, refused
        finally:
            self.remove_class("sv-busy")

    def close(self) -> None:
        if self.comm is not None:
            close_all(self._needs_data)
            close_all(self)


def explained(error: BaseException) -> str:
    """The message beside a control that was put back."""
    if isinstance(error, ShardvizError):
        return f"Not changed. {error}"
    logging.getLogger("shardviz").error("A control failed", exc_info=error)
    return f"{type(error).__name__}: {error}"
