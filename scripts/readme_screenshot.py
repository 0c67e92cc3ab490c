"""Remake the README's picture from the tour, in real JupyterLab: `make screenshot`."""

import shutil
import tempfile
from pathlib import Path

from tests.browser.actions import block, open_tab
from tests.browser.lab import Notebook, chromium, jupyter_lab

NOTEBOOKS = Path(__file__).parents[1] / "nbs"
MARGIN = 6  # pixels


def main():
    with tempfile.TemporaryDirectory() as home, jupyter_lab(home) as server, chromium() as browser:
        shutil.copy(NOTEBOOKS / "00_tour.ipynb", server.root)
        notebook = Notebook(browser, server, "00_tour.ipynb", width=1240, height=2400, scale=1.5)
        notebook.run_all()
        board = notebook.page.locator(".sv-board")
        open_tab(board, "Buckets")
        last = block(board, "Hottest ids of item_id")
        last.scroll_into_view_if_needed()
        notebook.wait_for_charts()
        notebook.page.mouse.move(0, 0)
        top, bottom = board.bounding_box(), last.bounding_box()
        clip = {
            "x": top["x"] - MARGIN,
            "y": top["y"],
            "width": top["width"] + 2 * MARGIN,
            "height": bottom["y"] + bottom["height"] - top["y"] + MARGIN,
        }
        notebook.page.screenshot(path=NOTEBOOKS / "dashboard.png", clip=clip)


if __name__ == "__main__":
    main()
