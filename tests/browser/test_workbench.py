import re

import pytest
from playwright.sync_api import expect

from tests.browser.support import MARKS, lit, node, press
from tests.views import models

pytestmark = MARKS

WRONG_RULE = """
@fl.op
def cube(xp, x):
    return x * x * x
cube.gradient(lambda dy, y, x: dy * 3 * x * x * fl.where(x > 1, 2, 1))
loss, feed = models.rnn(lambda z: fl.tanh(cube(z)))
feed["x"][:3] = 0
feed["x"][3] *= 9
bench = fl.debug(loss, feed)
bench
"""


def test_the_explorer_plays_pauses_and_steps(notebook):
    view = notebook.run("view = fl.views.BackwardExplorer(models.rnn()[0])\nview")
    narration = view.locator(".fl-narration")
    press(view, "Play")
    expect(narration).to_contain_text("for itself is 1")
    press(view, "Pause")
    view.get_by_label("Position").fill("4")
    expect(narration).to_contain_text("into the block")
    expect(node(view, "tanh_grad")).to_have_css("opacity", "0")
    press(view, "Next step")
    expect(narration).to_contain_text("recurrent › rule applied")
    expect(lit(view, "current")).to_have_text(["tanh_grad"])
    expect(node(view, "tanh_grad")).to_have_css("opacity", "1")
    press(view, "Previous step")
    notebook.expect("view.position", 4)


def test_the_explorer_shows_what_a_stop_a_list_or_a_loss_changes(notebook):
    view = notebook.run("fl.views.BackwardExplorer(models.mlp()[0])")
    node(view, "tanh").click()
    press(view, "Stop the gradient at hidden")
    expect(view.locator(".fl-change")).to_contain_text("4 grad ops vanished")
    expect(node(view, "tanh_grad")).to_have_count(0)
    expect(view.locator(".fl-code")).to_contain_text("var('tanh_0').stop_gradient = True")
    press(view, "Let the gradient through hidden")
    expect(view.locator(".tag", has_text="appeared")).to_have_count(4)
    view.locator("summary").click()
    view.get_by_label("w", exact=True).uncheck()
    expect(view.locator(".fl-code")).to_contain_text("parameter_list=['b', 'v']")
    expect(node(view, "w@GRAD")).to_have_count(0)
    view = notebook.run("fl.views.BackwardExplorer(models.lstm()[0])")
    view.get_by_label("Loss").select_option("mean_1")
    expect(view.locator(".fl-change")).to_contain_text("vanished")
    expect(node(view, "square_grad")).to_have_count(0)


def test_the_builder_adds_by_picking_undoes_and_copies_out(notebook):
    notebook.context.grant_permissions(["clipboard-read", "clipboard-write"])
    view = notebook.run("view = fl.views.Builder()\nview")
    preview, code = view.locator(".fl-preview"), view.locator(".fl-code")
    for kind, name, shape in [("Data", "x", "batch, 8"), ("Parameter", "w", "8, 3")]:
        press(view, kind)
        view.get_by_label("name").fill(name)
        view.get_by_label("shape").fill(shape)
        press(view, "Add")
        expect(code).to_contain_text(f"{name} = fl.")
    view.get_by_label("Op", exact=True).select_option("matmul")
    press(view, "x")
    press(view, "x")
    expect(preview).to_contain_text("matmul takes (m, k) and (k, n)")
    expect(view.get_by_role("button", name="Add")).to_be_disabled()
    view.get_by_label("b", exact=True).fill("")
    node(view, "w").click()
    expect(preview).to_contain_text("float32[batch, 3]")
    press(view, "Add")
    expect(node(view, "matmul")).to_be_visible()
    press(view, "Copy")
    copied = {}
    exec(notebook.page.evaluate("navigator.clipboard.readText()"), copied)
    assert str(copied["program"]) == notebook.value("str(view.program)")
    press(view, "Undo")
    expect(node(view, "matmul")).to_have_count(0)


def test_the_stepper_scrubs_plays_and_goes_op_by_op(notebook):
    view = notebook.run(
        "trace = fl.trace(*models.lstm())\n"
        "view = fl.views.Stepper(trace, tokens=[f'<w{t}>' for t in range(12)])\nview"
    )
    when, strips = view.locator(".fl-when"), view.locator(".fl-strip")
    view.get_by_label("Position").fill("14")
    expect(when).to_have_text("← backward · step 9 · “<w9>”")
    peak = notebook.value("float(trace.value(view.variables[0])[9, 0].max())")
    expect(strips.first).to_contain_text(f"to {peak:.3g}")
    view.get_by_label("Row").fill("1")
    view.get_by_label("Row").blur()
    expect(when).to_contain_text("padding")
    view.get_by_label("Position").fill("11")
    press(view, "f sigmoid")
    press(view, "Next op")
    expect(strips.first).to_contain_text("o = sigmoid")
    press(view, "h multiply")
    press(view, "Next op")
    notebook.expect("[view.direction, view.step]", ["backward", 11])
    view.locator(".fl-column").first.locator("[data-name]").nth(1).click(position={"x": 5, "y": 30})
    expect(when).to_contain_text("forward → · step 0")
    expect(strips.first).to_contain_text("c = add")
    press(view, "Play")
    expect(when).to_contain_text(re.compile("step [2-9]"))
    press(view, "Pause")
    view.get_by_label("Weight").select_option("b")
    expect(view).to_contain_text("b@GRAD: steps' shares")
    view.get_by_label("Scale gradients per step").check()
    expect(view).to_contain_text("step's peak")
    view.locator("summary").click()
    view.get_by_label("g", exact=True).uncheck()
    notebook.expect("len(view.variables)", 5)
    notebook.value("setattr(view, 'step', 5)")
    expect(when).to_contain_text("step 5")


def test_the_stepper_jumps_to_the_first_nan_and_to_a_breakpoint(notebook):
    view = notebook.run(
        "loss, feed = models.rnn()\nfeed['x'][2, 1] = 500\nfeed['x'][4, 2] = np.nan\n"
        "fl.trace(loss, feed)"
    )
    press(view, "First NaN")
    expect(view.get_by_role("status")).to_contain_text("first NaN is in the value of matmul_0")
    expect(view.locator(".fl-when")).to_have_text("forward → · step 4")
    expect(view.locator(".fl-strip").first).to_contain_text("8 NaN or Inf")
    view.get_by_label("Limit").fill("50")
    press(view, "Next hit")
    expect(view.locator(".fl-when")).to_have_text("forward → · step 2")


def test_the_stepper_goes_through_an_inner_loop(notebook):
    view = notebook.run("view = fl.views.Stepper(fl.trace(*models.nested()))\nview")
    view.get_by_label("Loop").select_option("1")
    view.get_by_label("Outer step").fill("2")
    view.get_by_label("Outer step").blur()
    view.get_by_label("Position").fill("5")
    expect(view.locator(".fl-when")).to_have_text("forward → · step 2, 5")
    notebook.expect("[view.step, view.inner_steps]", [2, [5]])
    peak = notebook.value("float(view._trace.value('tanh_0')[2, 5, 0].max())")
    expect(view.locator(".fl-strip").first).to_contain_text(f"to {peak:.3g}")


def test_a_check_gives_its_verdict_and_plots_for_each_parameter_and_op(notebook):
    view = notebook.run("fl.check_gradients(*models.mlp())")
    expect(view.locator(".fl-verdict")).to_contain_text("OK")
    titles = ["numeric against analytic", "error against step size", "analytic", "numeric"]
    titles.append(re.compile(r"^error ≤ [\d.]+e-\d+$"))
    expect(view.locator(".fl-chart .name > title")).to_have_text(titles)
    view.get_by_role("button", name=re.compile(r" v error")).click()
    expect(view.locator(".dot")).to_have_count(48)
    view.get_by_role("button", name="tanh").click()
    expect(view.locator(".fl-plots")).to_contain_text("tanh, for z: 80 of 80 elements probed")


def test_a_finding_selects_its_op_and_step_everywhere(notebook):
    views = notebook.run(WRONG_RULE)
    expect(views.first).to_contain_text("FAILED")
    expect(node(views, "cube_grad").locator(".tag")).to_contain_text("wrong gradient")
    notebook.expect("[bench.selection, bench.step]", ["cube_0", 3])
    node(views.nth(1), "tanh").click()
    views.get_by_label("Position").first.fill("1")
    notebook.expect("[bench.selection, bench.step]", ["tanh_0", 1])
    views.locator(".fl-finding", has_text="wrong gradient, step 3").click()
    expect(lit(views.nth(1), "selected")).to_have_text(["cube"])
    expect(views.nth(1).locator(".fl-inspector")).to_contain_text("Values at step 3")
    expect(views.locator(".fl-when")).to_contain_text("step 3")
    expect(views.locator(".fl-strip").first).to_contain_text("= cube(z)")
    notebook.expect("[bench.selection, bench.step]", ["cube_0", 3])
    views.get_by_label("Position").first.fill("5")
    expect(views.nth(1).locator(".fl-inspector")).to_contain_text("Values at step 5")
    notebook.page.get_by_text("Gradient check", exact=True).click()
    expect(views.locator(".fl-plots").last).to_contain_text("cube, for z")


def test_names_stay_literal_in_the_workbench(notebook):
    views = notebook.run("bench = fl.debug(*models.hostile())\nbench")
    expect(views.locator(".fl-subjects code")).to_contain_text(models.HOSTILE)
    for name in models.HOSTILE:
        notebook.value(f"setattr(bench, 'selection', {name!r})")
        expect(views.nth(1).locator("h3")).to_have_text(name)
    assert views.locator("img, b, i, u, fn, script").count() == 0


@pytest.mark.parametrize("theme", ["Dark", "Light"])
def test_the_workbench_follows_the_theme_and_fits_700_pixels(notebook, theme):
    size = notebook.page.viewport_size
    notebook.page.set_viewport_size({"width": 700, "height": size["height"]})
    notebook.theme(theme)
    views = notebook.run("fl.debug(*models.lstm())")
    paper = "rgb(33, 33, 33)" if theme == "Dark" else "rgb(255, 255, 255)"
    expect(views.first).to_have_css("background-color", paper)
    for tab in notebook.page.locator(".fl-workbench .lm-TabBar-tab").all():
        tab.click()
        spill = views.evaluate_all("views => views.map((v) => v.scrollWidth - v.clientWidth)")
        assert max(spill) <= 1
    assert views.first.bounding_box()["x"] + views.first.bounding_box()["width"] <= 700
    notebook.page.set_viewport_size(size)


def test_a_long_list_shows_the_chosen_row_and_every_verdict_in_full(notebook):
    view = notebook.run(
        "with fl.Program():\n"
        "    weights = [fl.parameter(f'encoder/attention/query/w{n}', (2,)) for n in range(30)]\n"
        "    loss = fl.sum(fl.stack(weights))\n"
        "view = fl.views.ReportView(fl.check_gradients(loss, {}))\nview"
    )
    chosen = view.locator(".fl-subjects [aria-pressed=true]")
    expect(chosen).to_contain_text("w0")
    notebook.value("setattr(view, 'selection', weights[29])")
    expect(chosen).to_contain_text("w29")
    expect(chosen).to_be_in_viewport()
    assert chosen.locator("small").evaluate("words => words.scrollWidth <= words.clientWidth")
