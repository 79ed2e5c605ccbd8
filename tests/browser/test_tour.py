import nbformat
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from fluidnb import assets
from tests.browser import lab
from tests.browser.support import MARKS, lit, node, press

pytestmark = MARKS


def test_the_tour_is_kept_without_outputs():
    cells = nbformat.read(assets.folder("notebooks") / "tour.ipynb", 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_the_tour_runs_every_view_answers_and_pictures_outlast_the_kernel(browser, server):
    notebook = lab.Notebook(browser, server, "fluidnb-tour.ipynb")
    page = notebook.page
    notebook.command("notebook:run-all-cells")
    assert notebook.value("float(accuracy)") >= 0.9
    assert notebook.value("[check.ok, bench.report.ok]") == [True, False]

    def view(last_line):
        cell = page.locator(".jp-CodeCell").filter(has=page.locator(".cm-line", has_text=last_line))
        cell.first.scroll_into_view_if_needed()
        return cell.first.locator(".fl-view")

    graph = view("pairs = fl.append_backward")
    node(graph, "tanh").click()
    expect(lit(graph, "twin")).to_have_text(["tanh_grad"])
    expect(graph.locator(".fl-inspector")).to_contain_text("It overwrites z")
    press(explorer := view("BackwardExplorer"), "Previous step")
    expect(explorer.locator(".fl-narration")).to_contain_text("skipped")
    view("check = ").get_by_role("button", name="tanh").click()
    expect(view("check = ").locator(".fl-plots")).to_contain_text("none wrong")
    view("trace = ").get_by_label("Position").fill("10")
    expect(view("trace = ").locator(".fl-when")).to_have_text("← backward · step 5")
    node(view("bench = ").nth(1), "add").click()
    expect(view("bench = ").locator(".fl-finding").first).to_have_attribute("aria-pressed", "false")
    view("bench = ").locator(".fl-finding").first.click()
    expect(lit(view("bench = ").nth(1), "selected")).to_have_text(["softsign"])
    press(view("builder = "), "Undo")
    expect(node(view("builder = "), "w")).to_have_count(0)
    pictures = page.locator("[class^=fl-picture] img")
    expect(pictures.locator("visible=true")).to_have_count(0)

    saved = notebook.save()
    outputs = [output for cell in saved.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if output.output_type == "error"]
    assert notebook.path.stat().st_size < 2_000_000
    assert notebook.problems == []

    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    notebook.context.close()
    reopened = lab.Notebook(browser, server, "fluidnb-tour.ipynb")
    first = reopened.page.locator("[class^=fl-picture] img").first
    first.scroll_into_view_if_needed()
    assert first.evaluate("image => image.naturalWidth") > 300
    apology = reopened.page.get_by_text("model not found").first
    expect(apology).to_be_attached()
    expect(apology).to_be_hidden()
    reopened.context.close()

    exported = browser.new_page(offline=True)
    exported.set_content(HTMLExporter().from_notebook_node(saved)[0])
    widths = exported.locator("[class^=fl-picture] img").evaluate_all(
        "images => images.map((image) => image.clientWidth)"
    )
    assert len(widths) == 9 and min(widths) > 100
    exported.close()
