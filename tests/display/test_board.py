"""The live view, from the kernel's side. tests/browser/ has the other side."""

import gc
import json

import pytest
from ipywidgets.widgets.widget import _instances as live_widgets

import shardviz as sv
from tests.display.sample import sample


def drawn(board, page=0):
    widget = board._pages[page]
    return json.dumps(json.loads(getattr(widget, "canvas", widget).blocks), ensure_ascii=False)


@pytest.fixture
def board():
    board = sample(4).widget()
    yield board
    board.close()


def test_the_selector_and_the_property_are_one(board):
    board._selector.input.value = 2
    assert board.rank == 2 and "rank 2, letter" in drawn(board)
    board.rank = 3
    assert board._selector.input.value == 3
    with pytest.raises(sv.InputError, match="no rank 4: choose from 0 to 3"):
        board.rank = 4


def test_a_control_follows_the_one_before_it():
    board = sample(names=("country", "id")).widget()
    fields = board._panes[0].fields
    fields["letter"].input.value = 6
    assert "letter y" in drawn(board)
    fields["table"].input.value = "id"
    assert (fields["letter"].input.max, fields["letter"].input.value) == (1, 0)
    assert "letter i" in drawn(board)


def test_a_bad_entry_keeps_the_picture_and_says_why(board):
    field = board._panes[0].fields["find"]
    field.input.value = "12"
    good = drawn(board)
    field.input.value = "<b>"
    assert drawn(board) == good
    assert "&lt;b&gt;&#39; is not a number" in field.message.value
    board.rank = 1
    assert "rank 1, letter i, found 12" in drawn(board) and field.input.value == "<b>"
    field.input.value = "13"
    assert "found 13" in drawn(board) and field.message.value == ""


def test_two_edits_that_are_only_valid_together(board):
    fields = board._panes[0].fields
    fields["factor"].input.value = "6"
    assert "up to 4" in fields["factor"].message.value
    fields["ranks"].input.value = 8
    assert board.reports[0].headline == "Rank 0 gets 6,000 ids of item"
    assert fields["factor"].message.value == ""
    assert board._selector.input.max == 7


def test_a_smaller_world_brings_the_rank_back_into_it(board):
    board.rank = 3
    board._panes[0].fields["ranks"].input.value = 2
    assert board.rank == 0 and "rank 0, letter" in drawn(board)


def test_a_report_without_its_data_greys_only_what_needs_it():
    report = sample()
    report._invocation = None
    pane = report.widget()._panes[0]
    assert {name for name, field in pane.fields.items() if field.input.disabled} == {
        "ranks",
        "factor",
    }
    assert "need the original data" in pane._controls.children[-1].value


def test_moving_controls_leaves_no_widgets_behind(board):
    fields = board._panes[0].fields
    before = len(live_widgets)
    for move in range(200):
        fields["ranks"].input.value = 2 + move % 5
        board.rank = move % 2
    assert len(live_widgets) == before


@pytest.mark.parametrize(
    "make", [lambda: sample().widget(), lambda: sv.dashboard(sample()).widget()]
)
def test_closing_frees_every_widget(make):
    gc.collect()
    before = set(live_widgets)
    make().close()
    assert set(live_widgets) == before


def test_a_dashboard_shares_the_rank_between_worlds_of_two_sizes():
    board = sv.dashboard(sample(8), sample(2)).widget()
    assert board._tabs.options == ("Sample 1", "Sample 2", "This rank")
    board.rank = 5
    assert "rank 5, letter" in drawn(board, 0)
    board._tabs.index = 1
    assert "has 2 ranks, so no rank 5" in drawn(board, 1)
    board._tabs.index = 2
    assert "What landed on rank 5" in drawn(board, 2) and ">166<" in drawn(board, 2)  # 1000 // 6


def test_a_dashboard_refuses_what_is_no_report():
    with pytest.raises(sv.InputError, match="at least one report"):
        sv.dashboard()
    with pytest.raises(sv.InputError, match=r"not a list\. Unpack it"):
        sv.dashboard([sample()])
