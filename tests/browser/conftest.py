import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser import lab

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    if not lab.chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=lab.chromium())


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    with lab.serve(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture(scope="package")
def scratch(browser, server):
    notebook = lab.Notebook(browser, server)
    notebook.run(lab.PRELUDE)
    return notebook


@pytest.fixture
def notebook(scratch):
    """The one notebook that the tests share. A console error fails the test that caused it."""
    scratch.problems.clear()
    yield scratch
    assert scratch.problems == []
