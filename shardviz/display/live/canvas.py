"""The widget that shows blocks.

It stands in for plotly's `FigureWidget`, which sends 5 MB each time one is made, cannot change its
traces across a reload, and follows neither the cell's width nor the theme.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import anywidget
import traitlets

from shardviz.display.drawing.scene import for_browser
from shardviz.display.records.marks import Block
from shardviz.display.web.assets import asset, canvas_script, plotly_script


class Canvas(anywidget.AnyWidget):
    _esm = canvas_script() + asset("widget.js")
    _css = asset("canvas.css") + asset("widget.css")

    # JSON text, since ipywidgets would walk a list item by item in Python.
    blocks = traitlets.Unicode("[]").tag(sync=True)

    def __init__(self, on_pick: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._on_pick = on_pick
        self.on_msg(self._receive)

    def show(self, blocks: Sequence[Block]) -> None:
        self.blocks = json.dumps([for_browser(block) for block in blocks], separators=(",", ":"))

    def _receive(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        if "want" in message:
            self.send("plotly", [plotly_script().encode()])
        else:
            self._on_pick(message["control"], message["value"])
