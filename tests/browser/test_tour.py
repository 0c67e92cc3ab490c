"""The tour, run in real JupyterLab, with every control of its dashboard."""

import re
import shutil
from pathlib import Path

import pytest

from tests.browser.actions import bar, block, choose, click, clipped_text, enter, field, open_tab
from tests.browser.lab import Notebook
from tests.references import require

expect = require("playwright.sync_api").expect

TOUR = Path(__file__).parents[2] / "nbs/00_tour.ipynb"


@pytest.fixture(scope="module")
def notebook(browser, server):
    shutil.copy(TOUR, server.root)
    notebook = Notebook(browser, server, TOUR.name)
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.run_all()
    yield notebook
    notebook.close()


@pytest.fixture
def board(notebook):
    yield notebook.page.locator(".sv-board")
    notebook.assert_no_errors()


def bar_values(chart):
    return [int(text.replace(",", "")) for text in chart.locator(".bartext").all_text_contents()]


def test_each_analysis_leaves_a_card(notebook, board):
    cards = notebook.page.locator(".jp-OutputArea-output.jp-RenderedHTML")
    for words in ("Axes by factor", "Ids per rank", "Nodes on each rank"):
        expect(cards.filter(has_text=words)).to_have_count(1)


def test_axes_controls(board):
    open_tab(board, "Axes")
    enter(board, "step", 2)
    expect(block(board, "Candidates in step 2")).to_be_visible()
    choose(board, "tensor", "result 0")
    expect(block(board, "Result 0 before")).to_contain_text("partial sums")

    enter(board, "operand-1", "('y', 'z')")
    expect(field(board, "operand-1").locator(".sv-message")).to_contain_text("z")
    expect(block(board, "Axes by factor")).to_contain_text("all-gather")
    enter(board, "operand-1", "('y', None)")
    expect(block(board, "Axes by factor")).not_to_contain_text("all-gather")

    enter(board, "mesh", "x=4, y=2")
    expect(board).to_contain_text("Computed for 8 ranks")
    choose(board, "strategy", "erase")
    expect(block(board, "Why")).not_to_contain_text("beats")
    enter(board, "mesh", "x=2, y=2")
    expect(field(board, "rank")).to_contain_text("of 4")


def test_buckets_controls(board):
    open_tab(board, "Buckets")
    loads = block(board, "Ids per rank")
    expect(loads.locator(".bartext")).to_have_count(4)
    assert sum(bar_values(loads)) == 3 * 100_000  # three ids in each row of the log
    click(bar(loads, 2))
    expect(block(board, "On rank 2")).to_be_visible()

    choose(board, "table", "country")
    expect(block(board, "Hottest ids of country")).to_be_visible()
    enter(board, "find", 151)  # 200 rows make blocks of 50
    expect(board).to_contain_text("Id 151 of country goes to rank 3 as 1")
    choose(board, "count", "unique ids")
    expect(block(board, "Unique ids per rank")).to_be_visible()
    choose(board, "count", "ids")

    options = field(board, "suggestion").locator("option").all_text_contents()
    choose(board, "suggestion", next(one for one in options if one.startswith("interleave")))
    expect(block(board, "In your pipeline")).to_contain_text("def ")
    choose(board, "suggestion", "none")

    enter(board, "buckets", 2)
    expect(field(board, "buckets").locator(".sv-message")).to_contain_text("4 ranks")
    enter(board, "buckets", 16)
    expect(field(board, "buckets").locator(".sv-message")).to_have_text("")
    enter(board, "world-size", 8)
    expect(board).to_contain_text("Computed for 8 ranks")
    expect(loads.locator(".bartext")).to_have_count(8)
    assert sum(bar_values(loads)) == 3 * 100_000


def test_splits_controls(board):
    open_tab(board, "Splits")
    expect(board).to_contain_text(re.compile(r"Leak: \d+ of 2,000 nodes"))
    verdicts = block(board, "What each rank says")
    expect(verdicts).to_contain_text("✕ leak")
    choose(board, "method", "gigl")
    expect(board).to_contain_text("No leak: each of 2,000 nodes")
    expect(verdicts).not_to_contain_text("✕ leak")

    enter(board, "val", 0)
    expect(board).to_contain_text(" 0 val,")
    enter(board, "test", 0.5)
    expect(board).to_contain_text(re.compile(r" (9\d\d|1,0\d\d) test\)"))
    enter(board, "node", 1234)
    expect(board).to_contain_text("Node 1234")


def test_one_page_has_all_that_landed_on_a_rank(board):
    enter(board, "rank", 3)
    open_tab(board, "This rank")
    expect(board).to_contain_text("What landed on rank 3")
    expect(block(board, "Its tiles")).to_contain_text("[256:512, 512:1024]")
    expect(block(board, "On rank 3")).to_contain_text("item_id")
    expect(board.locator(".sv-canvas:visible")).to_contain_text("train")


@pytest.mark.parametrize(("theme", "width"), [("dark", 900), ("light", 1600)])
def test_no_tab_is_clipped(notebook, board, theme, width):
    notebook.set_theme(theme)
    notebook.set_width(width)
    titles = {
        "Axes": "Traffic",
        "Buckets": "Ids sent",
        "Splits": "Nodes on each rank",
        "This rank": "Its tiles",
    }
    for tab, title in titles.items():
        open_tab(board, tab)
        expect(block(board, title)).to_be_visible()
        notebook.wait_for_charts()
        assert clipped_text(board) == [], tab


def test_the_dashboard_is_live_after_a_reload(notebook, board):
    notebook.reload()
    open_tab(board, "Buckets")
    enter(board, "rank", 1)
    expect(block(board, "On rank 1")).to_be_visible()
    expect(block(board, "Ids per rank").locator(".bartext").first).to_be_visible()
