"""Opening saved reports."""

import importlib

from shardviz.errors import InputError
from shardviz.io.archive import damaged, read_archive
from shardviz.report import SEVERITIES, Finding, Origin, PathLike, Report

# A file names only a kind, never a class: nothing outside this table is ever imported for it.
KINDS = {
    "axes": "shardviz.axes.plan:Plan",
    "axes-reshard": "shardviz.axes.report:Reshard",
    "axes-run": "shardviz.axes.run:Run",
    "axes-tiles": "shardviz.axes.report:Tiles",
    "buckets": "shardviz.buckets.report:BucketReport",
    "audit": "shardviz.splits.audits.report:AuditReport",
    "splits": "shardviz.splits.report:SplitReport",
    "checkup": "shardviz.cli.checkup:Checkup",
    "cluster": "shardviz.runtime.status:Status",
    "comparison": "shardviz.report:Comparison",
    "program": "shardviz.programs.report:ProgramReport",
}


def load(path: PathLike) -> Report:
    """Open a file written by `report.save`. No ranks are started, and nothing is unpickled.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = sv.splits.analyze(nodes=range(1000), ranks=4)
    ...     loaded = sv.load(report.save(pathlib.Path(folder, "splits.shardviz")))
    >>> loaded.totals == report.totals
    True
    """
    manifest, frames = read_archive(path)
    kind = str(manifest.get("kind"))
    if kind not in KINDS:
        raise InputError(
            f"{path} holds a report of the kind {kind!r}, which this shardviz does not know. "
            "Upgrade shardviz to open it."
        )
    module, name = KINDS[kind].split(":")
    report_class = getattr(importlib.import_module(module), name)
    try:
        report = report_class._restore(manifest["facts"], frames, Origin(**manifest["origin"]))
        # As saved, not worked out again: a later release may judge or word them differently.
        report.headline = str(manifest["headline"])
        findings = [Finding(**finding) for finding in manifest["findings"]]
        report.findings = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
        repr(report)
    except Exception as error:  # whatever is missing or mistyped, the cause and cure are the same
        raise damaged(path, error) from error
    return report
