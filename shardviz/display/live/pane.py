"""One report as widgets: headline, controls and picture."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from shardviz.display import markup
from shardviz.display.drawing import captions
from shardviz.display.drawing.scene import Scene
from shardviz.display.live.canvas import Canvas
from shardviz.display.live.field import Field, close_all, input_class
from shardviz.display.records.view import Control, Entry
from shardviz.errors import InputError, ShardvizError

NEEDS_DATA = "Greyed controls need the original data, which a saved report does not hold."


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
        self._refused: dict[str, Any] = {}  # edits that stay in their fields, not yet applied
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
            value = self._refused.get(control.name, scene.state[control.name])
            row[-1].show(control, value, disabled=control.reruns and loaded)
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
            field.input.value = str(value) if isinstance(field.control, Entry) else value

    def _change(self, name: str, value: Any) -> None:
        field = self.fields[name]
        self._refused[name] = value
        try:
            self._apply(field, value)
        except Exception as error:  # ipywidgets would swallow it, and the view would seem stuck
            expected = isinstance(error, ShardvizError)
            if not expected:
                logging.getLogger("shardviz").exception("The control %r failed", name)
            field.say(str(error) if expected else f"{type(error).__name__}: {error}", refused=True)
        self._on_redraw()

    def _apply(self, field: Field, value: Any) -> None:
        if field.control.reruns:
            rerunning = {control.name for control in self.scene.controls if control.reruns}
            edits = {name: edit for name, edit in self._refused.items() if name in rerunning}
            scene = self._rerun(field, edits)
        else:
            edits = {field.control.name: value}
            scene = self.scene.choose(field.control.name, value)
        scene.blocks  # noqa: B018  (a bad entry raises here, before anything has changed)
        for name in edits:
            del self._refused[name]
            self.fields[name].say()
        self.show(scene)

    def _rerun(self, field: Field, edits: dict[str, Any]) -> Scene:
        field.say("Working…")
        self.add_class("sv-busy")
        try:
            scene = self.scene.rerun(edits)
        finally:
            self.remove_class("sv-busy")
            field.say()
        try:
            scene.blocks  # noqa: B018
        except InputError:  # what was looked up may not be in the new report
            return Scene(scene.view, scene.rank, {})
        return scene

    def close(self) -> None:
        if self.comm is not None:
            close_all(self._needs_data)
            close_all(self)
