"""Each control's effect, from the kernel's side."""

import numpy as np
import pytest

import shardviz as sv
from shardviz.buckets import Table, analyze
from tests.display.sample import HOSTILE
from tests.display.test_board import drawn


@pytest.fixture(scope="module")
def log():
    return sv.datasets.click_log(20_000)


@pytest.fixture(scope="module")
def report(log):
    return analyze(log, sv.datasets.click_tables())


@pytest.fixture
def board(report):
    board = report.widget()
    yield board
    board.close()


def choose(board, name, value):
    """Set a control, and give the message beside it."""
    field = board._panes[0].fields[name]
    field.input.value = value
    return field.message.value


def panel(board, title):
    return next(block for block in board._panes[0].scene.blocks if block.title.startswith(title))


def test_table_count_and_rank(board, log):
    assert "Hottest ids of item_id" in drawn(board)
    choose(board, "table", "country")
    assert list(panel(board, "Hottest ids of country").marks[0].values) == list(
        log["country"].value_counts()[:8]
    )
    choose(board, "count", "unique_ids")
    items = panel(board, "Unique ids per rank").marks[1]
    assert list(items.values) == np.bincount(log["item_id"].unique() // 12_500).tolist()
    board.rank = 3
    assert "On rank 3" in drawn(board)
    assert list(panel(board, "Buckets").marks[2].x[:2]) == [0.75, 1]


def test_world_size_and_buckets(board):
    assert "80 buckets, fewer than the 128 ranks" in choose(board, "world_size", "128")
    assert "not a whole number" in choose(board, "buckets", "many")
    assert choose(board, "buckets", "256") == ""
    assert board.reports[0].layout.num_buckets == (256, 128, 128)
    assert not board.reports[0].origin.measured


def test_a_suggestion_is_shown_before_and_after(board):
    assert choose(board, "suggestion", "fitted") == ""
    before, after = (panel(board, when).marks[0].values for when in ("Before", "After"))
    assert before.sum() == after.sum() and before.max() > 3 * before.mean() > 2.7 * after.max()
    assert "def remap" in drawn(board)
    choose(board, "suggestion", "deduplicate")
    before, after = (panel(board, when).marks[0].values for when in ("Before", "After"))
    assert before.sum() == 20_000 and (after <= before).all() and after[0] < 0.8 * before[0]


def test_looking_up_an_id(board):
    choose(board, "find", "12,501")
    assert "Id 12501 of item_id goes to rank 1 as 1, in bucket 1." in drawn(board)
    choose(board, "find", str(2**64 - 1))
    assert f"goes to rank 3 as {2**62 - 1}. It is out of range." in drawn(board)
    assert choose(board, "find", str(2**70)) and "out of range" in drawn(board)


def test_a_loaded_report_keeps_what_needs_no_ranks(report, tmp_path):
    board = sv.load(report.save(tmp_path / "report.shardviz")).widget()
    greyed = {name for name, field in board._panes[0].fields.items() if field.input.disabled}
    assert greyed == {"world_size", "buckets"}
    assert choose(board, "suggestion", "hash") == "" and "After" in drawn(board)


def test_the_dashboard_page(report):
    board = sv.dashboard(report).widget()
    board.rank, board._tabs.index = 2, 1
    assert "On rank 2" in drawn(board, 1)


@pytest.mark.parametrize(
    ("data", "table", "options"),
    [
        ([[], []], Table("t", 1), {"world_size": 1}),
        ([5, 5, 7], Table("t", 0, kind="managed", buckets=6), {}),
        ([5, 5, -7], Table("t", 2**63 - 1), {}),
        ([1, 1, 2], Table("t", 3, boundaries=[0, 0, 1, 3, 3]), {"loads_only": True}),
    ],
)
def test_odd_reports_are_drawn_in_every_form(data, table, options, tmp_path):
    report = analyze(data, table, **options)
    assert report.headline in report._repr_html_()
    assert "Ids per rank" in report.to_html(tmp_path / "page.html").read_text()
    assert len(report.figure().data) > 3


def test_many_hostile_tables_in_a_large_world():
    names = [*HOSTILE, *(f"table_{index}" for index in range(55))]
    tables = [Table(name, 10**6) for name in names]
    report = analyze(dict.fromkeys(names, np.arange(300) % 50), tables, world_size=4096)
    card, shown = report._repr_html_(), drawn(report.widget())
    assert len(card.encode()) < 200_000 and "54 other tables" in card
    assert "6 of 60 tables" in shown and "Left out: 44 uneven tables" in shown
    assert "<img src=x" not in card + shown + report.suggest()[0]._repr_html_()
