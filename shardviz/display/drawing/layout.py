"""A panel's axes, guides and bands as a plotly layout."""

import math

from shardviz.display import palette
from shardviz.display.drawing.traces import TICK_FORMATS, Json, plain
from shardviz.display.records.marks import Axis, Band, Guide, Heatmap, Panel, stacked
from shardviz.text import shorten

FONT = 'system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif'
GRID = "rgba(128,138,150,0.2)"

SHARED: Json = {
    "font": {"family": FONT, "size": 12, "color": palette.INK},
    "paper_bgcolor": "rgba(0,0,0,0)",
    "plot_bgcolor": "rgba(0,0,0,0)",
    "barmode": "overlay",  # every bar comes with its own base
    "uniformtext": {"mode": "hide", "minsize": 9},  # or text shrinks to fit any box, however small
    "hoverlabel": {
        "bgcolor": palette.PAPER,
        "bordercolor": palette.MUTED,
        "font": {"family": FONT, "size": 12, "color": palette.INK},
        "align": "left",
    },
}


def layout(panel: Panel) -> Json:
    return {
        **SHARED,
        "height": panel.height,
        "margin": {"l": 6, "r": _room_for_labels(panel), "t": 14, "b": 6},
        "minreducedheight": 16,  # or a low panel gives its tick labels no room
        "showlegend": False,  # drawn in HTML, where it can wrap
        "hovermode": panel.hover_by,
        "xaxis": axis(panel.x),
        "yaxis": axis(panel.y),
        "shapes": shapes(panel),
    }


def _room_for_labels(panel: Panel) -> int:
    """plotly leaves too little room for the text past the longest level bar."""
    level = [bars for bars, _ in stacked(panel.marks) if bars.horizontal and bars.text is not None]
    return 14 + 5 * max((len(text) for bars in level for text in bars.text or ()), default=0)


def round_step(span: float, most: int) -> float:
    """The least of 1, 2 or 5 times a power of ten that divides `span` into at most `most` parts.

    >>> round_step(83_501, 5), round_step(8, 16)
    (20000, 0.5)
    """
    power = 10 ** math.floor(math.log10(span / most))
    return next(power * digit for digit in (1, 2, 5, 10) if span <= most * power * digit)


def axis(spec: Axis) -> Json:
    result: Json = {
        "type": "log" if spec.log else "linear",
        "visible": not spec.hidden,
        "title": {"text": plain(spec.title), "standoff": 6, "font": {"size": 11}},
        "ticks": "",
        "tickfont": {"size": 11},
        "ticklabelstandoff": 4,
        "automargin": True,
        "showgrid": spec.grid,
        "gridcolor": GRID,
        "zeroline": spec.grid,
        "zerolinecolor": GRID,
        **TICK_FORMATS[spec.unit],
    }
    if spec.range is not None:
        low, high = (math.log10(end) if spec.log else float(end) for end in spec.range)
        result["range"] = [high, low] if spec.reverse else [low, high]
        if spec.integer and high > low and not spec.log:
            step = 1 if high - low <= 16 else max(1, round_step(high - low, 8))
            result |= {"tick0": 0, "dtick": step}
    elif spec.reverse:
        result["autorange"] = "reversed"
    if spec.log:
        result["dtick"] = 1
    if spec.ticks is not None:
        result |= {
            "tickmode": "array",
            "tickvals": [float(place) for place in spec.ticks],
            "ticktext": [plain(shorten(str(name))) for name in spec.ticks.values()],
        }
    return result


def shapes(panel: Panel, suffix: str = "") -> list[Json]:
    """Guides and bands; `suffix` names the subplot that they belong to."""
    result = []
    for mark in panel.marks:
        if isinstance(mark, Guide):
            if not math.isfinite((mark.x or 0) + (mark.y or 0)):
                continue  # JSON has no NaN, and the browser would refuse the whole picture
            line = {"color": mark.colour, "width": 1.2, "dash": "4px,3px"}
            style: Json = {"type": "line", "line": line, "opacity": 0.65}
        elif isinstance(mark, Band):
            fill = palette.faded(mark.colour, 0.2)
            style = {"type": "rect", "fillcolor": fill, "line": {"width": 0}, "layer": "below"}
            if any(
                isinstance(other, Heatmap) for other in panel.marks
            ):  # whose cells would hide it
                style = {"type": "rect", "line": {"color": palette.INK, "width": 1.2}}
        else:
            continue
        for name, place in (("x", mark.x), ("y", mark.y)):
            ends = (
                (0, 1) if place is None else place if isinstance(place, tuple) else (place, place)
            )
            style[f"{name}ref"] = f"{name}{suffix}" + (" domain" if place is None else "")
            style[f"{name}0"], style[f"{name}1"] = map(float, ends)
        result.append(style)
    return result
