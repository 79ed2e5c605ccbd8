"""Right rules, bad gradients."""

import numpy as np
import pytest

import fluidnb as fl
from benchmarks.book import MODELS
from tests.debugger.support import kinds, model, normal, only, passes, rnn

ORIGINS = {
    "sqrt at 0": (
        lambda x: fl.sum(fl.sqrt(fl.sum(x * x, 1))),
        [[0, 0], [3, 4]],
        "sqrt",
        "gradient of `sqrt` makes Inf in element [0]",
    ),
    "hidden by where": (
        lambda x: fl.sum(fl.where(x > 0, fl.sqrt(x), 3 * x)),
        [-1, 4],
        "sqrt",
        "`where` hides",
    ),
    "log of softmax, NaN": (
        lambda x: -fl.sum([0, 1] * fl.log(fl.softmax(x))),
        [0, 800],
        "log",
        "log_softmax",
    ),
    "log of softmax, Inf": (
        lambda x: -fl.sum([1, 0] * fl.log(fl.softmax(x))),
        [0, 800],
        "log",
        "-Inf in element [0]",
    ),
    "overflow": (lambda x: fl.sum(fl.log(1 + fl.exp(x))), [0, 720], "exp", "Inf in element [1]"),
    "quiet overflow": (lambda x: fl.sum(1 / (1 + fl.exp(-x))), [-720], "exp", "x = 720"),
    "0 over 0": (lambda x: fl.sum(fl.tanh(x / fl.sum(x * x))), [0, 0], "divide", "b = 0"),
    "arccos at 1": (lambda x: fl.sum(fl.arccos(x)), [0, 1], "arccos", "element [1]"),
    "a row all masked": (
        lambda x: fl.softmax(x + np.array([[0, -np.inf], [-np.inf] * 2])).sum(),
        np.ones((2, 2)),
        "softmax",
        "masked_softmax",
    ),
    "beside a mask": (
        lambda x: fl.softmax(fl.log([0, 1, 1]) + fl.sqrt(x))[1],
        [1, 1, -1],
        "sqrt",
        "element [2]",
    ),
}


@pytest.mark.parametrize("call", [fl.diagnose, fl.check_gradients])
@pytest.mark.parametrize("case", ORIGINS)
def test_the_op_that_first_makes_a_nan_or_inf(case, call):
    build, value, op, words = ORIGINS[case]
    report = call(model(build, x=value))
    assert not report.ok and kinds(report, "fault") == ["non_finite"], report
    assert report.findings[0].op.type == op and words in report.findings[0].message


@pytest.mark.parametrize(
    "total", [lambda outputs, last: fl.sum(last), lambda outputs, last: fl.sum(outputs)]
)
@pytest.mark.parametrize(("bad", "op"), [(-1, "log"), (1e30, "square"), (np.nan, "log")])
def test_the_step_of_a_nan(bad, op, total):
    data = np.ones((60, 2, 3))
    data[37, 1, 2] = data[50, 0, 0] = bad
    loss, feed = rnn(
        lambda x, h, w: fl.sin(h @ w + fl.log(x) + fl.square(x)), data, loss=total, w=np.eye(3)
    )
    finding = only(fl.diagnose(loss, feed), "non_finite")
    assert finding.step == 37 and finding.op.type in (op, "square" if np.isnan(bad) else op)
    assert "1, 2]" in finding.message and "sin" in [op.type for op in finding.path]


def test_the_step_of_an_inf_in_backward_with_nan_padding():
    data = np.ones((9, 2, 1))
    data[3:, 0], data[5, 1] = np.nan, 0
    loss, feed = rnn(lambda x, h, w: h + fl.sqrt(x * w), data, lengths=np.array([3, 9]), w=1)
    finding = only(fl.diagnose(loss, feed), "non_finite")
    assert (finding.op.type, finding.step) == ("sqrt", 5) and "[1, 0]" in finding.headline


def test_a_nan_in_nested_loops_and_a_branch():
    def step(x, h, w):
        def body(state):
            i, y = state
            return i + 1, fl.cond(i == 1, lambda: y + fl.log(x), lambda: y * w)

        return fl.while_loop(lambda state: state[0] < 3, body, (0, h))[1]

    loss, feed = rnn(step, np.array([[1], [1], [-1], [1]]), state=1.0, w=0.5)
    assert only(fl.diagnose(loss, feed), "non_finite").steps == (2, 1)


def test_float32_overflow_is_seen_in_float32():
    loss = model(lambda x: fl.sum(fl.exp(x)), "float32", x=[100])
    assert only(fl.diagnose(loss), "non_finite").op.type == "exp"


def test_a_harmless_mask_is_no_finding():
    mask = np.tril(np.ones((3, 3), bool))
    loss = model(lambda w: fl.sum(fl.softmax(fl.where(mask, w, -np.inf)) * w), w=normal(3, 3))
    assert not fl.diagnose(loss).findings


def test_a_dead_output_layer():
    loss = model(lambda w, b: fl.mean((fl.relu(w * [1, 2] + b) - [1, 3]) ** 2), w=0.5, b=-4)
    assert only(fl.diagnose(loss), "dead_units").op.type == "relu"


@pytest.mark.parametrize(
    ("op", "scale", "shift"),
    [("relu", 1, np.repeat([-50, 0], [10, 6])), ("tanh", 100, 0), ("sigmoid", 1, 40)],
)
def test_dead_and_saturated_layers(op, scale, shift):
    def build(w, v):
        return fl.mean((getattr(fl, op)(scale * normal(32, 4) @ w + shift) @ v) ** 2)

    loss = model(build, w=normal(4, 16), v=normal(16, 1))
    assert only(fl.diagnose(loss), "dead_units").op.type == op


@pytest.mark.parametrize(
    ("cut", "op"),
    [
        (fl.stop_gradient, "stop_gradient"),
        (fl.round, "round"),
        (lambda x: x > 0, "greater"),
        (lambda x: x * 0, "multiply"),
        (lambda x: fl.clip(x, 0, 1), "clip"),
    ],
)
def test_where_a_path_is_cut(cut, op):
    loss = model(lambda u, w: (w * (cut(3 * u) + 1) - 1) ** 2, u=1, w=2)
    report = fl.diagnose(loss)
    finding = only(report, "cut_gradient")
    assert report.ok and finding.op.type == op and "`u`" in finding.message


def test_unused_frozen_and_unchosen_parameters_are_no_warnings():
    def build(used, spare, frozen, other):
        frozen.stop_gradient = True
        return fl.cond(used > 0, lambda: used * frozen, lambda: other * 2)

    report = passes(fl.diagnose(model(build, used=1, spare=1, frozen=1, other=1)))
    assert sorted(f.variables[0].name for f in report.findings) == ["other", "spare"]


@pytest.mark.parametrize(
    "compare",
    [lambda p, y: (p - y) ** 2, lambda p, y: abs(y - p), lambda p, y: y * fl.log(p) + (1 - y) * p],
)
def test_a_column_against_a_row(compare):
    loss = model(lambda p: fl.mean(compare(p, np.array([1, 2, 6]))), p=[[1], [2], [6]])
    assert set(kinds(fl.diagnose(loss))) == {"suspicious_broadcast"}


def test_tables_made_on_purpose():
    def distances(x):
        squares = fl.sum(x * x, 1)
        return fl.mean(fl.exp(2 * x @ x.T - squares[:, None] - squares)) + fl.mean(
            (squares[:, None] - squares) ** 2
        )

    passes(fl.diagnose(model(distances, x=0.3 * normal(4, 2))))


def test_softmax_twice():
    twice = model(lambda z: -fl.log_softmax(fl.softmax(z))[0], z=[0, 10, 0])
    assert only(fl.diagnose(twice), "double_softmax").op.type == "log_softmax"
    moved = model(
        lambda z: fl.softmax_cross_entropy(fl.dropout(fl.softmax(z), 0.01)[None], [0])[0],
        z=[0, 1, 0],
    )
    only(fl.diagnose(moved), "double_softmax")
    passes(fl.diagnose(model(lambda z: -fl.log_softmax(fl.log_softmax(z))[0], z=[0, 10, 0])))


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize(
    ("step", "w", "kind"),
    [
        (lambda x, h, w: fl.tanh(w * h + x), 0.5, "vanishing"),
        (lambda x, h, w: w * h + x, 1.5, "exploding"),
        (lambda x, h, w: w * h + x, 0.95, None),
    ],
)
def test_through_time(step, w, kind, scale):
    loss, feed = rnn(
        step, np.full((30, 1), 0.5), loss=lambda outputs, last: scale * fl.sum(last), w=w
    )
    report = fl.diagnose(loss, feed)
    assert kinds(report) == [kind] * bool(kind)
    assert all(f.op.type == "recurrent" and 0 < f.step < 29 for f in report.findings)


@pytest.mark.parametrize(
    ("act", "gain", "kind"),
    [("sigmoid", 1, "vanishing"), ("relu", 5, "exploding"), ("tanh", 1, None)],
)
def test_through_depth(act, gain, kind):
    def build(**weights):
        x = normal(16, 32)
        for w in weights.values():
            x = getattr(fl, act)(x @ w)
        return 1e-6 * fl.mean(x)

    weights = {f"w{i}": gain * normal(32, 32, seed=i) / 32**0.5 for i in range(12)}
    assert kinds(fl.diagnose(model(build, **weights))) == [kind] * bool(kind)


@pytest.mark.parametrize("name", MODELS)
def test_book_models_are_healthy_fresh_and_trained(name):
    book = MODELS[name]("small")
    passes(fl.diagnose(book.loss, book.feed))
    update, exe = fl.optimizer.Adam(1e-2).minimize(book.loss), fl.Executor()
    losses = [exe.run(book.program, book.examples(32, seed), [update])[0] for seed in range(250)]
    assert np.mean(losses[-20:]) < 0.6 * losses[0]
    passes(fl.diagnose(book.loss, book.feed))
    passes(fl.check_gradients(book.loss, book.feed))


def test_a_hinge_loss_with_most_margins_met_is_healthy():
    scores = np.repeat([0.5, 9], [1, 31]) * np.ones((16, 1))
    passes(fl.diagnose(model(lambda w: fl.mean(fl.relu(1 - w * scores)), w=1)))


@pytest.mark.parametrize("op", ["elu", "gelu", "softplus", "softmax"])
def test_other_activations_gone_flat(op):
    def build(w, v):
        z = normal(16, 4) @ w
        return fl.mean((getattr(fl, op)(1e4 * z if op == "softmax" else z - 40) @ v - 1) ** 2)

    report = fl.diagnose(model(build, w=normal(4, 8), v=normal(8, 1)))
    assert (report.findings[0].kind, report.findings[0].op.type) == ("dead_units", op)


@pytest.mark.parametrize("lengths", [None, np.array([5, 2])])
def test_a_state_detached_at_every_step(lengths):
    loss, feed = rnn(
        lambda x, h, w: fl.tanh(x * w + fl.stop_gradient(h)), normal(5, 2, 3), lengths=lengths, w=1
    )
    assert only(fl.diagnose(loss, feed), "cut_gradient").op.type == "stop_gradient"


def test_a_short_row_does_not_hide_vanishing():
    loss, feed = rnn(lambda x, h, w: w * h + x, normal(40, 2, 1), lengths=np.array([3, 35]), w=0.3)
    only(fl.diagnose(loss, feed), "vanishing")


def test_mistakes_inside_steps_and_branches():
    def deep(x, h, w):
        for _ in range(12):
            x = fl.sigmoid(w * x)
        return x + h

    assert only(fl.diagnose(*rnn(deep, normal(3, 2), w=1)), "vanishing").step == 2
    with fl.Program():
        w = fl.parameter("w", (3, 1))
        errors, _ = fl.recurrent(lambda x, h: ((x @ w - x[:, 0]) ** 2, h), normal(2, 4, 3), ())
        z = fl.cond(w.sum() < 99, lambda: fl.exp(fl.log_softmax(w.T)), lambda: w.T)
    only(fl.diagnose(fl.mean(errors)), "suspicious_broadcast")
    only(fl.diagnose(fl.log_softmax(z)[0, 0]), "double_softmax")


def test_sizes_that_vary_from_step_to_step():
    passes(fl.diagnose(*rnn(lambda x, h, w: h + fl.tanh(w * x[x > 0]).sum(), normal(6, 4), w=1)))


@pytest.mark.parametrize("right", [True, False])
def test_a_saturated_classifier_is_healthy_only_if_it_is_right(right):
    labels = np.arange(16) % 2
    scores = 12 * (2 * labels - 1) * (1 if right else -1)
    loss = model(lambda w: fl.mean((fl.sigmoid(w * scores) - labels) ** 2), w=1)
    assert kinds(fl.diagnose(loss)) == ["dead_units"] * (not right)


def test_a_weak_branch_beside_a_healthy_trunk_is_no_finding():
    def build(w):
        trunk = branch = fl.sin(normal(8, 8) @ w)
        for _ in range(7):
            branch = 0.1 * fl.tanh(branch)
        return fl.sum(fl.sin(trunk + branch))

    passes(fl.diagnose(model(build, w=normal(8, 8))))


@pytest.mark.parametrize("layers", [2, 8])
def test_a_fresh_transformer_with_tiny_weights_is_healthy(layers):
    def normed(x):
        return x * fl.rsqrt(fl.mean(x * x, -1, keepdims=True) + 1e-6)

    def build(table, **w):
        x = table[np.arange(16) % 11]
        for i in range(layers):
            q, k, v = (normed(x) @ w[f"{name}{i}"] for name in "qkv")
            x = x + fl.softmax(q @ k.T / 32**0.5) @ v @ w[f"o{i}"]
        return fl.mean(fl.softmax_cross_entropy(normed(x) @ table.T, np.arange(16) % 7))

    names = ["table", *(f"{name}{i}" for name in "qkvo" for i in range(layers))]
    weights = {name: 0.02 * normal(32, 32, seed=seed) for seed, name in enumerate(names)}
    passes(fl.diagnose(model(build, "float32", **weights)))


def test_a_tower_that_vanishes_beside_a_healthy_one():
    def build(w, v):
        deep = normal(8, 8) @ w
        for _ in range(12):
            deep = fl.sigmoid(deep)
        return fl.sum(fl.sin(deep + normal(8, 8) @ v))

    finding = only(fl.diagnose(model(build, w=normal(8, 8), v=normal(8, 8))), "vanishing")
    assert [v.name for v in finding.variables] == ["w"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["softmax", "layer_norm"])
def test_a_gradient_that_is_only_rounding_noise(op, dtype):
    loss = model(lambda w: fl.mean(getattr(fl, op)(normal(16, 4) @ w)), dtype, w=normal(4, 7))
    finding = only(fl.diagnose(loss), "cut_gradient")
    assert finding.op.type == op and "rounding noise" in finding.headline


def test_noise_at_a_minimum_or_in_a_cancelled_bias_is_healthy():
    x, y = normal(16, 3), normal(16, 2)
    best = np.linalg.lstsq(x, y, rcond=None)[0]
    passes(fl.diagnose(model(lambda w: fl.mean((x @ w - y) ** 2), "float32", w=best)))
    loss = model(
        lambda w, b: fl.mean(fl.standardize(x @ w + b, 0) * y), "float32", w=normal(3, 2), b=[1, 2]
    )
    passes(fl.diagnose(loss))


def test_a_choice_among_one_class_teaches_nothing():
    loss = model(lambda w: fl.mean(fl.softmax_cross_entropy(w, [0, 0])), w=normal(2, 1))
    only(fl.diagnose(loss), "cut_gradient")


def test_a_nan_that_a_rule_makes_points_to_the_rule():
    rectify = fl.op(lambda xp, x: xp.maximum(x, 0))
    rectify.gradient(lambda dy, y, x: dy * y / y)
    finding = only(fl.diagnose(model(lambda w: fl.sum(rectify(w)), w=[1, -1])), "non_finite")
    assert finding.rule and "in its rule" in finding.message and "[1]" in finding.headline


def test_a_nan_in_a_reversed_loop_is_placed_at_the_step_that_ran_first():
    data = np.ones((9, 2))
    data[[2, 6], 1] = -1
    loss = model(
        lambda w: fl.sum(fl.recurrent(lambda x, h: (h, h * w + fl.log(x)), data, w, None, True)[1]),
        w=[1, 1],
    )
    assert only(fl.diagnose(loss), "non_finite").step == 6


def test_a_nan_that_one_line_makes_in_every_layer_is_one_finding():
    def layers(w):
        return sum((w * layer / np.array([1.0, 0.0])).sum() for layer in (1, 2, 3))

    assert len(fl.diagnose(model(layers, w=[1.0, 2.0])).findings) == 1


def test_an_infinite_gradient_is_marked_backward_and_leaves_the_others_comparable():
    report = fl.check_gradients(model(lambda w: fl.sqrt(w).sum(), w=[0.0, 1.0, 2.0]))
    assert report.findings[0].backward
    assert report.compare("w").error_by_step()[1].min() < 1e-8


def test_a_sparse_code_on_a_few_examples_is_not_dead():
    x = normal(8, 2000) - 2.3  # every unit fires on one example in a hundred
    assert (x <= 0).all(axis=0).mean() > 0.9
    passes(fl.diagnose(model(lambda x, w: fl.sum(fl.sin(fl.relu(x) @ w)), x=x, w=normal(2000))))
