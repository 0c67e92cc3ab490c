"""The text blocks of the programs view."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from markupsafe import Markup

from shardviz.display import Section, byte_size, counted, markup, palette, shorten
from shardviz.programs.frames import total

_ALIKE = ("kind", "axes", "phase", "implicit", "cause", "dtype", "shape", "before", "after", "note")


def cost(moved: Any) -> str:
    return "unknown" if pd.isna(moved) else byte_size(moved)


def chips(axes: Sequence[str], colours: Mapping[str, str]) -> Markup:
    return markup.join(
        (markup.chip(shorten(axis, 20), colours.get(axis, palette.MUTED)) for axis in axes), ""
    )


def alike(collectives: pd.DataFrame, most: int) -> tuple[list[pd.DataFrame], int]:
    """The dearest sets of collectives that differ only in their layer, and how many sets exist."""
    keys = [collectives[name].map(str) for name in ("file", "where", *_ALIKE)]
    sets = collectives.groupby(keys, sort=False).ngroup()
    costs = collectives["moved_bytes"].astype(float).groupby(sets).sum()
    return [collectives[sets == one] for one in costs.nlargest(most).index], len(costs)


def _what(part: pd.DataFrame, colours: Mapping[str, str]) -> Markup:
    first = part.iloc[0]
    words = f"{total(part['count']):,} × {first['kind']}"
    return markup.styled("span", "white-space:nowrap", words, " ", chips(first["axes"], colours))


def _why(part: pd.DataFrame) -> Markup:
    first = part.iloc[0]
    who = "implicit" if first["implicit"] else "requested"
    return markup.join([shorten(first["cause"], 60), markup.faint(f"({first['phase']}, {who})")])


def _tensor(first: pd.Series) -> Markup:
    shape = f"{first['dtype']}{first['shape']}" if first["dtype"] else ""
    change = " → ".join(filter(None, [first["before"], first["after"]]))
    return markup.join([markup.code(shape), markup.faint(markup.code(shorten(change, 160)))])


def dearest_table(
    title: str, collectives: pd.DataFrame, colours: Mapping[str, str], most: int
) -> Section:
    """The dearest collectives of a whole program, each under its line."""
    parts, _ = alike(collectives, most)
    rows = [
        [
            markup.styled("span", "white-space:nowrap", shorten(part["where"].iloc[0], 40)),
            _what(part, colours),
            _why(part),
            _tensor(part.iloc[0]),
            cost(total(part["moved_bytes"])),
        ]
        for part in parts
    ]
    left = len(collectives) - sum(map(len, parts))
    note = f"{counted(left, 'more row')} in report.collectives." if left else ""
    table = markup.table(["line", "collective", "cause", "tensor", "moved"], rows, right=[4])
    return Section(title, table, wide=True, note=note)


def line_table(collectives: pd.DataFrame, colours: Mapping[str, str]) -> Section:
    """One line's text, and its collectives."""
    first, (parts, sets) = collectives.iloc[0], alike(collectives, 6)
    rows = (
        [
            _what(part, colours),
            _why(part),
            _modules(part),
            _tensor(part.iloc[0]),
            cost(total(part["moved_bytes"])),
        ]
        for part in parts
    )
    header = ["collective", "cause", "module", "tensor", "moved"]
    table = markup.table(header, rows, total=sets, right=[4])
    code = markup.code_block(shorten(first["code"], 400)) if first["code"] else ""
    notes = " ".join(dict.fromkeys(part["note"].iloc[0] for part in parts)).strip()
    title = shorten(first["where"], 80) + (f", in {first['function']}" if first["function"] else "")
    return Section(title, markup.join([code, table], ""), wide=True, note=notes)


def _modules(part: pd.DataFrame) -> Markup:
    first, *rest = dict.fromkeys(part["module"])
    return markup.join([shorten(first, 36), markup.faint(f"+{len(rest):,}") if rest else ""])


def parameter_table(parameters: pd.DataFrame) -> Section:
    rows = (
        [
            shorten(one.name, 40),
            markup.code(shorten(f"{one.dtype}{one.shape} {one.sharding}", 120)),
            byte_size(one.tile_bytes),
        ]
        for one in parameters.itertuples()
    )
    header = ["name", "tensor", "on a rank"]
    table = markup.table(header, rows, most=6, total=len(parameters), right=[2])
    return Section("Largest parameters", table)


def extra_table(name: str, frame: pd.DataFrame) -> Section:
    """A table that only one framework has."""
    shown = frame.copy()
    for column in frame.columns[frame.columns.str.endswith("bytes")]:
        shown[column] = frame[column].map(cost)
    return Section(name.capitalize(), markup.frame_table(shown), wide=True)
