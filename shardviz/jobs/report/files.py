"""What both reports say of the files that they were read from."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from shardviz.jobs.model.sources import LeftOut
from shardviz.report import Finding
from shardviz.text import counted, listed

_MOST_REASONS = 5


def path_text(path: str) -> str:
    """A file's name need not be valid Unicode, but a frame's text must."""
    return path.encode(errors="backslashreplace").decode()


def left_out_frame(files: Sequence[LeftOut]) -> pd.DataFrame:
    rows = [(path_text(one.path), path_text(one.reason)) for one in files]
    return pd.DataFrame(rows, columns=["file", "reason"], dtype=str)


def left_out_findings(left_out: pd.DataFrame) -> Iterator[Finding]:
    names = defaultdict(list)
    for path, reason in left_out.itertuples(index=False):
        names[reason].append(os.path.basename(path))
    parts = [
        f"{listed(own, 3)}{' each' * (len(own) > 1)} {reason}"
        for reason, own in [*names.items()][:_MOST_REASONS]
    ]
    if parts:
        is_cut = len(names) > _MOST_REASONS or max(map(len, names.values())) > 3
        yield Finding(
            "files-left-out",
            "warning",
            f"Left out {counted(len(left_out), 'file')}: {'; '.join(parts)}."
            + " See report.left_out for all." * is_cut,
        )
