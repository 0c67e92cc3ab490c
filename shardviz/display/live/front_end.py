"""The offline page in a cell, for front ends that cannot show live views."""

import os
import sys

from markupsafe import Markup

from shardviz.errors import unknown

VARIABLE = "SHARDVIZ_VIEWS"


def shows_widgets() -> bool:
    """Colab's widget manager does not carry the live view. marimo asks for `_display_` itself."""
    asked = os.environ.get(VARIABLE)
    if not asked:
        return "google.colab.output" not in sys.modules
    if asked not in ("live", "page"):
        raise unknown(f"value of {VARIABLE}", asked, ["live", "page"])
    return asked == "live"


def framed(page: str) -> str:
    """A frame keeps the page's styles and ids from the notebook's. The page sets its height."""
    frame = Markup('<iframe title="shardviz" style="{}" srcdoc="{}"></iframe>')
    return str(frame.format("width:100%;height:600px;border:none", page))
