import subprocess
import sys

import pygraphviz
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fluidnb as fl
from benchmarks.book import MODELS
from fluidnb.views.graph import drawing, formula
from fluidnb.views.graph.drawing import Drawing
from fluidnb.views.graph.inspector import Inspector
from fluidnb.views.markup import prose
from fluidnb.views.names import Names
from tests.core.random_programs import random_program
from tests.views import models
from tests.views.support import assert_tidy, drawn, node, texts, titles, words

SHAPES = [models.mlp, models.lstm, models.unet, models.attention, models.penalty, models.branches]


def open_everything(graph):
    while closed := {n.fold: True for n in graph.scene.nodes if n.style == "folded"}:
        graph.refold(graph.folds | closed)
    return graph.scene


def test_each_grad_op_faces_its_forward_op():
    scene = drawn(models.mlp()[0]).scene
    seams = set()
    for grad in (n for n in scene.nodes if n.lane == 1 and n.style == "op"):
        forward = scene.of_op[grad.ops[0].forward]
        assert (grad.title, grad.y) == (f"{forward.title}_grad", forward.y)
        seams.add(round(grad.centre[0] + forward.centre[0]))
    assert len(seams) == 1
    assert titles(scene, 1, "badge") == ["Σ axes", "sum", "seed 1"]
    assert titles(scene, 1, "chip") == ["w@GRAD", "b@GRAD", "v@GRAD"]
    assert node(scene, "sum").item is node(scene, "tanh").item


def test_only_edges_that_carry_a_gradient_are_mirrored():
    with fl.Program():
        w = fl.parameter("w", (2,))
        h = fl.tanh(w)
        loss = fl.sum(fl.exp(h) + fl.stop_gradient(fl.sin(h)))
    scene = drawn(loss).scene
    flows = {(a.source.title, a.target.title) for a in scene.arrows if a.style == "flow"}
    assert {("add_grad", "exp_grad"), ("exp_grad", "tanh_grad")} <= flows
    assert not any("no gradient" in flow for flow in flows)
    ghosts = [n.item.op.type for n in scene.nodes if n.style == "ghost"]
    assert ghosts == ["sin", "stop_gradient"]


def test_second_order_ops_get_a_lane_beside_the_ops_that_they_differentiate():
    scene = drawn(models.penalty()[0]).scene
    assert titles(scene, 2) == ["matmul_grad_grad", "tanh_grad_grad"]
    assert "square_grad" in titles(scene, 3)
    assert node(scene, "tanh_grad_grad").y == node(scene, "tanh").y
    assert node(scene, "square").y > node(scene, "reduce_sum").y


def test_a_weight_that_only_second_order_ops_reach_shows_its_gradient_there():
    with fl.Program():
        x = fl.data("x", ("batch", 2))
        energy = fl.sum(fl.tanh(x @ fl.parameter("w", (2, 4))) @ fl.parameter("v", (4, 1)))
        loss = fl.mean(fl.square(fl.gradients(energy, [x])[0]))
    fl.optimizer.SGD().minimize(loss)
    scene = Drawing(loss.program).scene
    assert_tidy(scene)
    chip = node(scene, "v@GRAD")
    assert [a.source.title for a in scene.arrows if a.target is chip] == ["matmul_grad_grad"]
    assert [a.target.title for a in scene.arrows if a.source is chip] == ["sgd"]


def test_an_optimizer_op_sits_on_its_parameters_row():
    loss, _ = models.mlp()
    fl.optimizer.Adam(clip_norm=1.0).minimize(loss)
    scene = Drawing(loss.program).scene
    steps = [n for n in scene.nodes if n.title == "adam"]
    assert [n.centre[1] for n in steps] == [node(scene, name).centre[1] for name in "wbv"]
    assert titles(scene, 2, "update")[3:] == ["clip_by_global_norm", "update"]


def test_a_superseded_pass_is_not_drawn():
    @fl.op
    def twice(xp, x):
        return 2 * x

    with fl.Program() as program:
        loss = fl.sum(twice(fl.parameter("w", (2,))))
    for factor in (3, 2):
        twice.gradient(lambda dy, y, x, factor=factor: factor * dy)
        fl.optimizer.SGD().minimize(loss)
    shown = texts(program.to_svg())
    assert shown.count("twice_grad") == shown.count("sgd") == 1


@pytest.mark.parametrize("model", SHAPES)
def test_models_are_tidy_folded_and_open(model):
    loss, _ = model()
    fl.optimizer.SGD().minimize(loss)
    graph = Drawing(loss.program)
    assert_tidy(graph.scene)
    open_everything(graph)
    graph.refold(graph.folds | {n.fold: True for n in graph.scene.nodes if n.fold})
    assert_tidy(graph.scene)
    assert {*graph.scene.of_op} == {*loss.program.blocks[0].walk()}


@pytest.mark.parametrize("name", MODELS)
def test_models_made_of_layers_draw_and_describe_every_node(name):
    graph = drawn(MODELS[name](size="tiny").loss)
    assert_tidy(graph.scene)
    inspector = Inspector(graph)
    assert all("<h3" in inspector.describe(n.key) for n in graph.scene.nodes)


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.booleans())
def test_random_programs_show_every_op(seed, twice):
    loss = random_program(seed).loss
    gradients = [g for _, g in fl.append_backward(loss) if g is not None]
    if twice and gradients:
        fl.append_backward(fl.sum(fl.square(gradients[0])))
    graph = Drawing(loss.program)
    scene = open_everything(graph)
    assert_tidy(scene)
    differentiated = [op for op in loss.program.blocks[0].walk() if op.role == "forward" or op.body]
    assert {*differentiated} <= {*scene.of_op}
    assert texts(graph.picture())


def test_skips_of_a_u_net_nest_beside_one_straight_column():
    scene = drawn(models.unet()[0]).scene
    assert len({round(n.centre[0]) for n in scene.nodes if n.lane == 0 and n.style == "op"}) == 1
    skips = [a.route for a in scene.arrows if a.target.lane == 0 and len(a.route) > 4]
    by_length = sorted(skips, key=len)
    assert len(skips) == 4 and by_length == sorted(skips, key=lambda route: route[2][0])


def test_long_repeats_fold_and_say_what_is_hidden():
    graph = drawn(models.unrolled(2000)[0])
    assert titles(graph.scene, 0, "op", "folded") == [
        *("fill_constant", "multiply", "slice", "add", "tanh", "1,999 more like it", "reduce_sum")
    ]
    assert "13,993 of them hidden in 1 folded group" in graph.scene.summary
    graph.refold(graph.folds_showing("tanh_1234"))
    assert any(n.key == "tanh_1234" for n in graph.scene.nodes)
    assert len(graph.scene.nodes) < 400


def test_heads_fold_by_their_shape_whatever_their_names():
    scene = drawn(models.attention(heads=12)[0]).scene
    assert titles(scene, 0, "frame", "folded")[:2] == ["head0", "11 more like it"]


def test_scopes_stay_open_unless_the_picture_gets_too_wide(monkeypatch):
    loss, _ = models.attention(heads=2)
    assert titles(drawn(loss).scene, 0, "folded") == ["head0", "head1"]
    monkeypatch.setattr("fluidnb.views.graph.scene.MAX_WIDTH", 9999)
    assert titles(drawn(loss).scene, 0, "folded") == []


def test_scopes_inside_a_loop_fold_too_when_the_picture_gets_too_wide(monkeypatch):
    def step(x_t, h):
        with fl.name_scope("cell"):
            return None, fl.tanh(fl.sin(x_t) + fl.cos(h))

    with fl.Program() as program:
        fl.recurrent(step, fl.data("x", ("time", 4)), fl.zeros((4,)))
    assert titles(Drawing(program).scene, 0, "folded") == []
    monkeypatch.setattr("fluidnb.views.graph.scene.MAX_WIDTH", 100)
    assert titles(Drawing(program).scene, 0, "folded") == ["cell"]


def test_a_wide_and_low_graph_has_its_backward_graph_below_it():
    with fl.Program():
        x = fl.data("x", ("batch", 4))
        acts = fl.tanh, fl.relu, fl.sin, fl.cos, fl.exp
        loss = fl.sum(fl.stack([f(x @ fl.parameter(f"w{n}", (4, 3))) for n, f in enumerate(acts)]))
    fl.optimizer.SGD().minimize(loss)
    scene = Drawing(loss.program).scene
    assert_tidy(scene)
    assert node(scene, "cos_grad").x == node(scene, "cos").x and scene.width < 1350


def test_a_lowered_loops_state_is_not_named_after_a_remark():
    loss, feed = models.rnn(fl.sigmoid)
    scene = Drawing(fl.Executor().lowered(loss.program, feed, [loss])).scene
    assert [n.title for n in scene.nodes if n.subtitle == "↻ previous"] == ["last"]


def test_a_program_with_no_structure_folds_into_runs():
    graph = drawn(models.tangle(3000, reach=3000)[0])
    assert len(graph.scene.nodes) < 600 and "hidden in" in graph.scene.summary


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    """A stall on a busy machine must not change what these tests see."""
    monkeypatch.setattr(drawing, "MAX_SECONDS", float("inf"))


@pytest.mark.parametrize("limit", [{"MAX_WORK": 600}, {"MAX_SECONDS": -1}])
def test_a_layout_that_overruns_folds_further(monkeypatch, limit):
    loss, _ = models.tangle(200, reach=100)
    assert "hidden" not in drawn(loss).scene.summary
    monkeypatch.setattr(drawing, *next(iter(limit.items())))
    assert "hidden in" in Drawing(loss.program).scene.summary


def test_an_empty_program_draws():
    assert "0 ops" in texts(fl.Program().to_svg())


def test_labels_are_the_users_names():
    def helper(x):
        return fl.exp(x)

    with fl.Program() as program:
        x = fl.data("x", (3, 4))
        first, second = fl.tanh(x), fl.sin(x)
        left, right = fl.split(x, 2, axis=1)
        returned = helper(x)
        renamed = fl.cos(x).named("chosen")
        outputs, (final, _) = fl.recurrent(lambda row, s: (row, s), x, (x[0], x[1]))
    variables = [first, second, left, right, returned, renamed, outputs, final]
    labels = ["first", "second", "left", "right", "returned", "chosen", "outputs", "final"]
    assert [*map(Names(program), variables)] == labels


def test_labels_come_from_code_that_has_returned():
    loss, _ = models.lstm()
    subtitles = {n.subtitle.partition(":")[0] for n in drawn(loss).scene.nodes}
    assert {"i", "f", "o", "g", "c", "h", "loss", "f@GRAD, c@GRAD"} <= subtitles


def describe(graph, title):
    return words(Inspector(graph).describe(node(graph.scene, title).key))


def test_the_inspector_gives_the_line_the_rule_and_why_an_op_runs_in_place():
    graph = drawn(models.mlp()[0])
    tanh = describe(graph, "tanh")
    assert "hidden = fl.tanh(z)" in tanh and "float32[batch, 16]" in tanh
    assert "dx = dy · (1 − y · y)" in tanh and "Yes. It overwrites z" in tanh
    assert "No. hidden is read later by multiply_grad" in describe(graph, "multiply")
    assert "db = aᵀ @ dy" in describe(graph, "matmul")
    assert "hidden is used 2 times" in describe(graph, "sum")


def test_in_a_loop_an_op_may_overwrite_what_its_rule_reads_and_says_why():
    graph = drawn(models.rnn(fl.sin)[0])
    assert "It overwrites z: the backward block has its own copy" in describe(graph, "sin")


def test_a_rule_shows_before_any_backward_pass():
    assert "dx = dy · (1 − y · y)" in describe(Drawing(models.mlp()[0].program), "tanh")


def test_a_power_in_a_rule_reads_as_one():
    with fl.Program() as program:
        fl.tanh(fl.parameter("w", (2,)))
    with fl.override_gradient("tanh", lambda dy, y, x: dy / (1 + x) ** 2):
        assert "dx = dy / (1 + x) ^ 2" in describe(Drawing(program), "tanh")


def test_names_stay_literal_in_svg_and_dot():
    loss, _ = models.hostile()
    fl.append_backward(loss)
    names = [*models.HOSTILE, "<b>x</b>"]
    shown = texts(loss.program.to_svg())
    assert {*names, "<i>scope</i>", "enc:0@GRAD"} <= {*shown}
    graph = pygraphviz.AGraph(loss.program.to_dot())
    assert len(graph) == len(names) + sum(len(block.ops) for block in loss.program.blocks)
    assert {*names} <= {*texts(graph.draw(format="svg", prog="dot"))}


def test_a_name_in_a_sentence_keeps_its_own_backticks():
    assert prose("Of `a`b``, `c`/`<d>`.") == (
        "Of <code>a`b`</code>, <code>c</code>/<code>&lt;d&gt;</code>."
    )


def test_control_characters_do_not_break_a_picture():
    with fl.Program() as program:
        fl.tanh(fl.data("a\0\x1b\ud800", (1,)))
    assert "a\ufffd\ufffd\ufffd" in texts(program.to_svg().encode())


def test_pictures_need_no_widget_library():
    code = (
        "import sys; from tests.views.models import *; p = mlp()[0].program;"
        "p.to_svg(), p.to_dot(), fl.views.to_html(p), fl.views.show(p);"
        "assert not {'IPython', 'ipywidgets', 'anywidget', 'pygraphviz'} & {*sys.modules}"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "tanh(add_0)" in done.stdout


def test_a_users_rule_is_shown_in_its_own_names():
    swish = fl.op(name="swish")(lambda xp, x: x / (1 + xp.exp(-x)))

    @swish.gradient
    def _(dy, y, x):
        gate = fl.sigmoid(x)
        return dy * (gate + y * (1 - gate)) + 1e-9 * x**2

    with fl.Program():
        y = swish(fl.parameter("w", ()))
    ((_, gradient),) = fl.append_backward(y)
    lines = ["gate = sigmoid(x)", "dx = dy · (gate + y · (1 − gate)) + 1e-09 · x ^ 2"]
    assert formula.of_rule(y.op) == formula.of_grad_op(gradient.op) == lines
