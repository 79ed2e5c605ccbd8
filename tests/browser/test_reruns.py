from importlib.util import find_spec

import pytest
from playwright.sync_api import expect

from tests.browser import lab
from tests.browser.support import MARKS, node

pytestmark = MARKS


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_a_view_is_never_stale_or_doubled_after_a_rerun_a_reload_or_a_restart(browser, server, app):
    if app == "notebook" and not find_spec("notebook"):
        pytest.skip("Notebook 7 is not installed")
    notebook = lab.Notebook(browser, server, f"reruns-{app}.ipynb", height=1700, app=app)
    page = notebook.page
    pictures = page.locator("[class^=fl-picture] img").locator("visible=true")
    graph = page.locator(".fl-view").nth(1)

    def expect_one_live_workbench(title):
        expect(page.locator(".fl-workbench")).to_have_count(1)
        expect(pictures).to_have_count(0)
        node(graph, title).click()
        expect(graph.locator("h3")).to_have_text(title)

    notebook.problems.clear()  # Notebook 7 logs errors of its own as it loads
    notebook.run(f"{lab.PRELUDE}\nfl.debug(*models.mlp())")
    for _ in range(2):
        notebook.command("notebook:run-cell")
    expect_one_live_workbench("tanh")
    assert notebook.problems == []
    notebook.reload()
    expect_one_live_workbench("add")
    notebook.restart()
    expect(graph.get_by_text("has stopped")).to_be_visible()
    notebook.reload()
    expect(pictures).to_have_count(2)
    expect(page.get_by_text("model not found")).to_be_attached()
    expect(page.get_by_text("model not found")).to_be_hidden()
    notebook.command("notebook:run-all-cells")
    expect_one_live_workbench("tanh")
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    node(graph, "add").dispatch_event("click")
    expect(graph.get_by_text("has stopped")).to_be_visible()
    notebook.context.close()


def test_a_view_that_a_slider_draws_replaces_the_one_before(notebook):
    views = notebook.run(
        "import ipywidgets\nfrom fluidnb.views.widgets import lifetime\n"
        "ipywidgets.interact(lambda steps=2: fl.trace(*models.rnn(steps=steps)), steps=(1, 9));"
    )
    expect(views.get_by_label("Position")).to_have_attribute("max", "3")
    connected = []
    for last in ("5", "7", "9"):
        notebook.page.locator(".noUi-handle").press("ArrowRight")
        expect(views.get_by_label("Position")).to_have_attribute("max", last)
        connected.append(notebook.value("len(lifetime._shown)"))
    notebook.expect("len(lifetime._shown)", connected[0])


def test_a_replaced_view_leaves_nothing_in_the_element_that_jupyter_keeps(notebook):
    view = notebook.run("models.mlp()[0].program")
    host = view.evaluate_handle("view => view.parentElement")
    notebook.command("notebook:run-cell")
    notebook.page.wait_for_function("host => !host.isConnected && !host.firstChild", arg=host)
