"""What changes from one program to another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from shardviz.display import byte_size, counted, listed
from shardviz.programs.frames import axes_name
from shardviz.report import Comparison, Finding

if TYPE_CHECKING:
    from shardviz.programs.report import ProgramReport


def compare_programs(before: ProgramReport, after: ProgramReport) -> Comparison:
    def traffic(name: str, keys: list[pd.Series]) -> pd.DataFrame:
        sides = zip((before, after), keys, strict=True)
        return _beside(name, *(one.collectives["moved_bytes"].groupby(k).sum() for one, k in sides))

    both = before.collectives, after.collectives
    frames = {
        # By their text, since an edit renumbers the lines below it.
        "lines": traffic("code", [c["code"].where(c["code"] != "", c["where"]) for c in both]),
        "axes": traffic("axes", [c["axes"].map(axes_name) for c in both]),
        "kinds": traffic("kind", [c["kind"] for c in both]),
        "memory": _beside("what", _memory(before), _memory(after)),
    }
    return Comparison(
        _headline(before, after),
        frames,
        before.origin if after.origin.measured else after.origin,
        findings=_findings(before, after),
        title="Bytes moved, by line",
        unit="bytes",
    )


def _memory(report: ProgramReport) -> pd.Series:
    return pd.Series({"parameters on the fullest rank": report.memory["parameter_bytes"].max()})


def _beside(name: str, before: pd.Series, after: pd.Series) -> pd.DataFrame:
    """Both values for each key, the greatest change first."""
    old, new = before.to_dict(), after.to_dict()
    rows = [(key, int(old.get(key, 0)), int(new.get(key, 0))) for key in old | new]
    rows.sort(key=lambda row: (-abs(row[2] - row[1]), -row[2]))
    changes = [(*row, row[2] - row[1]) for row in rows]
    return pd.DataFrame(changes, columns=[name, "before", "after", "change"])


def _headline(before: ProgramReport, after: ProgramReport) -> str:
    old, new = before.moved_bytes, after.moved_bytes
    runs = counted(after._runs, "collective")
    runs += "" if before._runs == after._runs else f" instead of {before._runs:,}"
    if old == new:
        return f"Traffic stays at {byte_size(new)}, in {runs}"
    if new < old:
        verb = f"falls by {1 - new / old:.{0 if new * 100 > old or not new else 2}%}"
    else:
        verb = f"rises {new / old:,.3g}-fold" if old else "rises"
    return f"Traffic {verb}, from {byte_size(old)} to {byte_size(new)}, in {runs}"


def _findings(before: ProgramReport, after: ProgramReport) -> Iterator[Finding]:
    old, new = (
        {f.code: f for f in one.findings if f.severity != "info"} for one in (before, after)
    )
    # What makes either total incomplete also qualifies their difference.
    kept = {
        code: one for code, one in old.items() if one.severity == "error" or code == "not-costed"
    }
    for code, finding in (kept | new).items():
        side = "Both" if code in old and code in new else "After" if code in new else "Before"
        yield Finding(code, finding.severity, f"{side}: {finding.message}")
    if gone := [code for code in old if code not in new and code not in kept]:
        yield Finding("findings-mended", "info", f"No longer found: {listed(gone)}.")
    if before.origin != after.origin:
        origins = f"Before: {before.origin}. After: {after.origin}."
        yield Finding("worlds-differ", "info", f"{origins} Bytes are summed over all ranks.")
