import pytest

from tests.browser import lab
from tests.references import require, unavailable


@pytest.fixture(scope="package")
def browser():
    require("playwright")
    if lab.find_chromium() is None:
        unavailable("Chromium is not on PATH; install it, or name it in SHARDVIZ_CHROMIUM")
    with lab.chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    from playwright.sync_api import expect

    expect.set_options(timeout=lab.PATIENCE_MS / 4)
    with lab.jupyter_lab(tmp_path_factory.mktemp("lab")) as server:
        yield server
