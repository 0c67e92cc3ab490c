"""Run code in real JupyterLab, and save a picture of every view under its cells.

SOURCE is a notebook, or a Python file whose cells are separated by `# %%` lines. To picture a
control's effect, set it from Python: `board = report.widget(); board.rank = 2;
board._panes[0].fields["method"].input.value = "sorted"; board`.
"""

import shutil
import tempfile
from pathlib import Path

import click

from tests.browser.lab import Notebook, chromium, jupyter_lab

LEAST_HEIGHT = 70  # pixels; anything lower is a line of text


@click.command(help=__doc__)
@click.argument("source", type=Path)
@click.argument("folder", type=Path)
@click.option(
    "--look", "looks", multiple=True, default=["light-1600", "dark-900"], show_default=True
)
def main(source, folder, looks):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home, jupyter_lab(home) as server, chromium() as browser:
        if source.suffix == ".ipynb":
            shutil.copy(source, server.root / "views.ipynb")
        else:
            server.write(
                "views.ipynb", *(cell.strip() for cell in source.read_text().split("# %%"))
            )
        notebook = Notebook(browser, server, "views.ipynb", height=4400)
        notebook.run_all()
        for look in looks:
            theme, width = look.split("-")
            notebook.set_theme(theme)
            notebook.set_width(int(width))
            notebook.page.wait_for_timeout(1000)
            notebook.wait_for_charts()
            views = [
                one for one in notebook.outputs() if one.bounding_box()["height"] > LEAST_HEIGHT
            ]
            for index, view in enumerate(views):
                view.screenshot(path=folder / f"{index}-{look}.png")
                print(folder / f"{index}-{look}.png")
        for error in notebook.errors:
            print("console error:", error[:500])


if __name__ == "__main__":
    main()
