"""What changes between two reports, from their frames."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardviz.axes.report.frames import frame
from shardviz.report import Comparison, Origin
from shardviz.text import byte_size, duration

if TYPE_CHECKING:
    import pandas as pd


def compare_traffic(
    totals: tuple[int, int], reshards: tuple[pd.DataFrame, pd.DataFrame], origin: Origin
) -> Comparison:
    """Each pair is before and after. `totals` are exact, which a frame's bytes may not be."""
    before, after = totals
    headline = f"Both move {byte_size(before)}"
    if before != after:
        verb = "falls" if after < before else "rises"
        headline = f"Traffic {verb} from {byte_size(before)} to {byte_size(after)}"
    old, new = (one.set_index("tensor") for one in reshards)
    if "seconds" in old and "seconds" in new:
        was, now = (duration(one["seconds"].sum()) for one in (old, new))
        headline += f", and the time goes from {was} to {now}"
    columns = {"before": old["moved_bytes"], "after": new["moved_bytes"]}
    columns |= {"pattern_before": old["pattern"], "pattern_after": new["pattern"]}
    table = {"reshards": frame(columns).reset_index()}
    return Comparison(headline, table, origin, title="Bytes moved", unit="bytes")


def compare_tiles(old: pd.DataFrame, new: pd.DataFrame, origin: Origin) -> Comparison:
    before, after = (tiles.set_index("rank")["bytes"] for tiles in (old, new))
    headline = f"The largest tile goes from {byte_size(before.max())} to {byte_size(after.max())}"
    table = frame({"before": before, "after": after}).reset_index()
    return Comparison(headline, {"tiles": table}, origin, title="Held", unit="bytes")
