"""Reports as text for a terminal."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from shardviz.errors import InputError
from shardviz.text import amount, byte_size, duration, shorten, text_width

if TYPE_CHECKING:
    import pandas as pd

    from shardviz.report import Finding

WIDEST_CELL = 64
_COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _visible(text: str) -> str:
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def say(text: str = "", *, err: bool = False, nl: bool = True, **style: Any) -> None:
    """Print any text: it can neither steer the terminal nor fail to encode."""
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = _visible(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        click.echo(click.style(text, **style) if style else text, err=err, nl=nl)
    except BrokenPipeError:  # `head` has had enough, but the files and the verdict are still due
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_report(report: Any, frame: str | None, most: int) -> None:
    """The headline, the summary or the named frame, the findings, and any suggestions."""
    say(report.headline, bold=True)
    say(f"{report.origin}.", dim=True)
    if frame is None and report.kind == "axes":
        _say_table(report.factors, most)
    if frame is None and report.kind == "profile":
        say("The times below are sums over all steps.", dim=True)
    _say_table(report.summary if frame is None else report.frames[frame], most)
    say(nl=bool(report.findings))
    for finding in report.findings:
        say_finding(finding)
    if frame is None and report.kind == "buckets":
        with suppress(InputError):  # a report of the loads alone has none
            if suggestions := report.suggest():
                say(f"\nWhat would even the load, best first:\n{suggestions!r}")


def say_finding(finding: Finding) -> None:
    text = str(finding)
    if sys.stdout.isatty():  # in a log, a finding stays on one line
        width = min(shutil.get_terminal_size().columns, 120)
        text = textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False)
    say(finding.severity, nl=False, fg=_COLOURS[finding.severity], bold=True)
    say(text.removeprefix(finding.severity))


def _say_table(frame: pd.DataFrame, most: int) -> None:
    """The first `most` rows, or all for 0. Numbers line up on the right, and text on the left."""
    if frame.empty:
        return
    columns = []
    for name, column in frame.head(most or len(frame)).items():
        cells = [str(name), *(_cell(str(name), value) for value in column.tolist())]
        width = max(map(text_width, cells))
        pad = str.rjust if column.dtype.kind in "iuf" else str.ljust
        columns.append([pad(cell, width + len(cell) - text_width(cell)) for cell in cells])
    say()
    for at, row in enumerate(zip(*columns, strict=True)):
        say("  ".join(row).rstrip(), dim=at == 0)
    if 0 < most < len(frame):
        say(f"The first {most:,} of {len(frame):,} rows; --rows 0 prints all.", dim=True)


def _cell(column: str, value: Any) -> str:
    import pandas as pd

    if pd.api.types.is_list_like(value):
        value = ", ".join(map(str, value))
    elif pd.isna(value):
        return ""
    elif isinstance(value, int | float) and "bytes" in column.split("_"):
        return byte_size(value)
    elif isinstance(value, int | float) and column.endswith("seconds"):
        return duration(value)
    elif isinstance(value, float):
        return amount(value)
    return shorten(_visible(" ".join(str(value).split())), WIDEST_CELL)
