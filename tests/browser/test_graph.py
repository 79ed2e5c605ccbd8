import re

from playwright.sync_api import expect

import fluidnb as fl
from fluidnb.cli import main
from tests.browser.support import MARKS, lit, node, press
from tests.views import models

pytestmark = MARKS


def graph(notebook, model):
    code = f"loss, feed = models.{model}\nfl.append_backward(loss)\n"
    return notebook.run(code + "view = fl.views.GraphView(loss)\nview")


def test_a_click_lights_the_grad_op_and_what_it_reads_and_fills_the_inspector(notebook):
    view = graph(notebook, "mlp()")
    node(view, "softmax_cross_entropy").click()
    expect(lit(view, "twin")).to_have_text(["softmax_cross_entropy_grad"])
    expect(lit(view, "read")).to_have_text(["label", "matmul"])
    node(view, "tanh").click()
    inspector = view.locator(".fl-inspector")
    for words in ("hidden = fl.tanh(z)", "dx = dy · (1 − y · y)", "It overwrites z"):
        expect(inspector).to_contain_text(words)
    notebook.expect("view.selection", "tanh_0")
    press(inspector, "z")
    expect(lit(view, "selected")).to_have_text(["add"])
    notebook.value("setattr(view, 'selection', 'v')")
    expect(lit(view, "selected")).to_have_text(["v"])


def test_grad_ops_blocks_scopes_and_repeats_open_and_fold(notebook):
    view = graph(notebook, "rnn()")
    node(view, "tanh_grad").locator(".toggle").click()
    expect(view.locator(".node.inner", has_text="subtract")).to_be_visible()
    node(view, "recurrent").locator(".toggle").click()
    expect(node(view, "tanh")).to_have_count(0)
    node(view, "recurrent_grad").dblclick()
    expect(node(view, "tanh")).to_have_count(1)
    view = graph(notebook, "attention()")
    expect(view.locator(".fl-status")).to_contain_text("hidden in 2 folded groups")
    node(view, "head0").first.locator(".toggle").click()
    expect(node(view, "softmax")).to_have_count(1)
    node(view, "7 more like it").first.locator(".toggle").click()
    expect(node(view, "head7")).to_have_count(2)


def test_search_opens_the_folds_that_hide_a_match(notebook):
    view = graph(notebook, "unrolled(300)")
    view.locator(".fl-stage").press("/")
    notebook.page.keyboard.type("tanh_250")
    expect(view.locator(".fl-search [role=option]")).to_have_count(2)
    notebook.page.keyboard.press("Enter")
    expect(lit(view, "selected")).to_have_text(["tanh"])
    expect(lit(view, "selected")).to_be_in_viewport()
    notebook.expect("view.selection", "tanh_250")


def test_pan_zoom_fit_and_the_keyboard(notebook):
    view = graph(notebook, "unet()")
    stage, mouse = view.locator(".fl-stage"), notebook.page.mouse
    last, first = node(view, "mean"), node(view, "image")
    expect(first).to_be_in_viewport()
    start, box = first.bounding_box(), stage.bounding_box()
    mouse.move(box["x"] + 20, box["y"] + 300)
    mouse.down()
    mouse.move(box["x"] + 20, box["y"] + 200, steps=3)
    mouse.up()
    assert round(start["y"] - first.bounding_box()["y"]) == 100
    press(view, "Zoom in")
    assert first.bounding_box()["width"] > 1.2 * start["width"]
    expect(last).not_to_be_in_viewport()
    press(view, "Fit")
    expect(last).to_be_in_viewport()
    expect(first).to_be_in_viewport()
    first.click()
    for key, title in [("ArrowDown", "conv2d"), ("ArrowDown", "relu"), ("g", "relu_grad")]:
        stage.press(key)
        expect(lit(view, "selected")).to_have_text([title])
    stage.press("Enter")
    expect(view.locator(".node.inner").first).to_be_visible()
    for key in ("d", "d", "Escape"):  # in a notebook, "d d" deletes the cell
        stage.press(key)
    expect(lit(view, "selected")).to_have_count(0)
    expect(stage).to_be_visible()


def test_overlays_have_words_and_a_legend(notebook):
    view = notebook.run("fl.views.GraphView(fl.trace(*models.mlp()))")
    for name, legend, tag in [
        ("gradient", "gradient norm", r"^1$"),
        ("time", "time, unfused", r"\d [µm]?s$"),
        ("memory", "bytes written", r"^320 B$"),
    ]:
        view.get_by_label("Colour by").select_option(name)
        expect(view.locator(".fl-legend")).to_contain_text(legend)
        expect(view.locator(".tag", has_text=re.compile(tag)).first).to_be_visible()
    node(view, "tanh").click()
    expect(view.locator(".fl-inspector .fl-chart")).to_contain_text(["hidden", "hidden@GRAD"])


def test_a_live_view_follows_later_cells(notebook):
    notebook.run("p = fl.Program()\nview = fl.views.GraphView(p, live=True)\nview")
    view = notebook.page.locator(".fl-view")
    expect(view).to_contain_text("0 ops")
    notebook.run("with p:\n    total = fl.sum(fl.parameter('w', (3,)))", keep=True)
    expect(node(view, "reduce_sum")).to_contain_text("total")
    notebook.run("fl.append_backward(total);", keep=True)
    expect(node(view, "reduce_sum_grad")).to_be_visible()
    notebook.run("view.close()", keep=True)
    expect(view).to_have_count(0)


def test_two_views_in_a_box_do_not_interfere(notebook):
    views = notebook.run(
        "import ipywidgets\nloss, _ = models.mlp()\n"
        "a, b = fl.views.GraphView(loss), fl.views.GraphView(loss)\nipywidgets.HBox([a, b])"
    )
    node(views.first, "tanh").click()
    node(views.last, "add").click()
    notebook.expect("[a.selection, b.selection]", ["tanh_0", "add_0"])
    assert views.first.bounding_box()["y"] == views.last.bounding_box()["y"]


def test_a_python_error_behind_a_click_shows_in_the_view(notebook):
    view = graph(notebook, "mlp()")
    notebook.value("setattr(view._inspector, 'describe', lambda *_: 1 / 0)")
    node(view, "tanh").click()
    expect(view.get_by_role("alert")).to_contain_text("ZeroDivisionError: division by zero")
    press(view, "Dismiss")
    expect(view.get_by_role("alert")).to_be_hidden()


def test_export_downloads_each_format(notebook):
    view = graph(notebook, "mlp()")
    for format, start in [("svg", "<svg"), ("dot", "digraph"), ("html", "<!doctype")]:
        with notebook.page.expect_download() as download:
            view.get_by_label("Export").select_option(format)
        assert download.value.path().read_text(encoding="utf-8").startswith(start)


def test_an_exported_page_works_alone_and_keeps_names_literal(browser, tmp_path):
    loss, _ = models.hostile()
    fl.append_backward(loss)
    fl.save(loss.program, tmp_path / "model")
    assert main(["show", str(tmp_path / "model")]) == 0
    page, problems = browser.new_page(offline=True), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.goto((tmp_path / "model.html").as_uri())
    view = page.locator(".fl-view")
    for name in models.HOSTILE:
        view.get_by_label("Search").fill(name)
        view.locator(".fl-search [role=option]").first.click()
        expect(view.locator("h3")).to_have_text(name)
    toggle = node(view, "reduce_sum_grad").locator(".toggle")
    press(view, "Fit")
    toggle.click()
    expect(view.locator(".node.inner").first).to_be_visible()
    toggle.click()
    expect(view.locator(".node.inner")).to_have_count(0)
    assert problems == [] and page.locator("img, b, i, u").count() == 0
    page.close()
