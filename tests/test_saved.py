"""Every report that a release has saved still opens, whole. Never rewrite a file in `saved/`."""

import io
import json
import zipfile
from functools import cached_property
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import shardviz as sv
from shardviz.io.archive import VERSION
from shardviz.loading import KINDS

SAVED = sorted(Path(__file__).parent.glob("saved/*.shardviz"))
each_file = pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)


def manifest_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("report.json"))


def test_every_kind_has_a_file_in_the_current_format():
    manifests = map(manifest_of, SAVED)
    assert {one["kind"] for one in manifests if one["version"] == VERSION} == set(KINDS)


@each_file
def test_nothing_in_the_file_is_lost(path):
    report, manifest = sv.load(path), manifest_of(path)
    assert report.headline == manifest["headline"]
    assert [vars(finding) for finding in report.findings] == manifest["findings"]
    with zipfile.ZipFile(path) as archive:
        for index, name in enumerate(manifest["frames"]):
            saved = pq.read_table(io.BytesIO(archive.read(f"frames/{index}.parquet")))
            assert set(saved.column_names) <= set(report.frames[name].columns)
            assert len(report.frames[name]) == saved.num_rows
    for name in dir(report):
        if isinstance(getattr(type(report), name, None), property | cached_property):
            getattr(report, name)


@each_file
def test_every_view_of_it_is_drawn(path, tmp_path):
    report = sv.load(path)
    assert str(report.origin) in report._repr_html_()
    assert str(report.origin) in report.to_html(tmp_path / "page.html").read_text("utf-8")
    board = sv.dashboard(report).widget()
    pane = board._panes[0]
    assert json.loads(pane.canvas.blocks)
    assert all(field.input.disabled for field in pane.fields.values() if field.control.reruns)
    board.close()
    with pytest.raises(sv.InputError, match="original data"):
        report.rerun()
