"""Wrong rules are found, blamed on their op, and named."""

import inspect

import numpy as np
import pytest

import fluidnb as fl
from benchmarks.planted import trials
from tests.debugger.support import kinds, model, normal, only, rnn

IDS = np.array([2, 0, 2, 2])
LAST_USES = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]])


def tanh_rule(change):
    return "tanh", lambda dy, y, x: change(dy * (1 - y * y), dy, x), lambda a, b: fl.tanh(a)


MISTAKES = {
    "sign": (*tanh_rule(lambda g, dy, x: -g), "wrong sign"),
    "factor": (*tanh_rule(lambda g, dy, x: 1.01 * g), "factor of 1.01"),
    "zero": (*tanh_rule(lambda g, dy, x: 0 * g), "is zero"),
    "missing": (*tanh_rule(lambda g, dy, x: None), "returns None"),
    "region": (*tanh_rule(lambda g, dy, x: fl.where(x < 0, -g, g)), "sign only where x < 0"),
    "elements": (
        *tanh_rule(lambda g, dy, x: g * (1 + np.eye(4)[1][:, None] * np.eye(4)[2])),
        "[1, 2]",
    ),
    "wrong_operation": ("tanh", lambda dy, y, x: dy * (1 - y), lambda a, b: fl.tanh(a), "y ** 2"),
    "unknown": ("tanh", lambda dy, y, x: dy * fl.cos(x), lambda a, b: fl.tanh(a), "does not match"),
    "upstream_ignored": ("tanh", lambda dy, y, x: 1 - y * y, lambda a, b: fl.tanh(a), "upstream"),
    "transposed": ("matmul", lambda dy, y, a, b: (dy @ b, a.T @ dy), fl.matmul, "transposed"),
    "swapped": ("multiply", lambda dy, y, a, b: (dy * a, dy * b), fl.multiply, "swapped"),
    "mean_for_sum": (
        "sum",
        lambda dy, y, x: dy * fl.ones_like(x) / 16,
        lambda a, b: a.sum(),
        "mean",
    ),
    "sum_for_mean": ("mean", lambda dy, y, x: dy * fl.ones_like(x), lambda a, b: a.mean(), "by 16"),
    "not_accumulated": (
        "gather",
        lambda dy, y, x, i: (LAST_USES @ dy, None),
        lambda a, b: a[IDS],
        "repeated",
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_mistake_is_named(mistake, scale, dtype):
    op, rule, function, words = MISTAKES[mistake]
    loss = model(
        lambda a, b: fl.norm(fl.sin(function(a, b)) + b) / scale,
        dtype,
        a=normal(4, 4),
        b=normal(4, 4, seed=1),
    )
    with fl.override_gradient(op, rule):
        report = fl.check_gradients(loss)
    finding = report.findings[0]
    assert not report.ok and kinds(report, "fault") == ["wrong_gradient"]
    assert finding.op.type.endswith(op) and finding.op in loss.program.blocks[0].ops
    assert finding.mistake == mistake and words in finding.message
    assert finding.step is None


def test_a_finding_gives_both_lines_and_the_worst_elements():
    @fl.op
    def cube(xp, x):
        return x**3

    rule_line = inspect.currentframe().f_lineno + 2

    @cube.gradient
    def _(dy, y, x):
        return dy * 2 * x**2

    loss, use_line = model(lambda w: fl.sum(cube(w)), w=[1, 5, 2]), inspect.currentframe().f_lineno
    report = fl.check_gradients(loss)
    finding = only(report, "wrong_gradient")
    assert (finding.op.source.line, finding.rule.line) == (use_line, rule_line)
    assert f"line {use_line}" in finding.message and f"line {rule_line}" in finding.message
    worst = finding.elements[0]
    assert worst.position == (1,) and worst.analytic / worst.numeric == pytest.approx(2 / 3)
    with pytest.raises(fl.Error, match="cube"):
        report.raise_if_failed()

    @cube.gradient
    def _(dy, y, x):
        return dy * 3 * x**2

    fl.check_gradients(loss).raise_if_failed()


def test_two_faults_are_found_as_two():
    loss = model(lambda w: fl.sum(fl.sin(fl.exp(fl.tanh(w)))), w=normal(5))
    with (
        fl.override_gradient("tanh", lambda dy, y, x: -dy * (1 - y * y)),
        fl.override_gradient("sin", lambda dy, y, x: -dy * fl.cos(x)),
    ):
        report = fl.check_gradients(loss)  # together they cancel in the parameter's gradient
    assert sorted(f.op.type for f in report.findings) == ["sin", "tanh"]


@pytest.mark.parametrize("size", [1e-100, 1e-12, 1e12, 1e100])
@pytest.mark.parametrize("op", ["square", "log", "reciprocal", "sqrt", "abs"])
def test_tiny_and_huge_inputs_hide_nothing(op, size):
    loss = model(lambda w: fl.sum(getattr(fl, op)(w)), w=size * np.array([1, 2, 3]))
    assert fl.check_gradients(loss).ok
    right = fl.registry.lookup(op).rule
    with fl.override_gradient(op, lambda dy, y, x: 1.01 * right(dy, y, x)):
        assert only(fl.check_gradients(loss), "wrong_gradient").mistake == "factor"


def test_one_wrong_element_among_many_is_found():
    spoilt = np.ones((300, 300))
    spoilt[123, 45] = 1.05
    loss = model(lambda w, v: fl.mean(fl.tanh(w) @ v), w=normal(300, 300), v=normal(300, 2))
    rules = {
        "tanh": lambda dy, y, x: dy * (1 - y * y) * spoilt,
        "matmul": lambda dy, y, a, b: (dy @ b.T * spoilt, a.T @ dy),
    }
    for op, rule in rules.items():
        with fl.override_gradient(op, rule):
            finding = only(fl.check_gradients(loss), "wrong_gradient")
        assert (finding.op.type, finding.elements[0].position) == (op, (123, 45))


def test_large_outputs_do_not_drown_a_fault_among_small_ones():
    loss = model(lambda w: fl.sum(fl.exp(w)), w=np.linspace(-5, 60, 200))
    with fl.override_gradient("exp", lambda dy, y, x: dy * fl.where(x < 0, 2 * y, y)):
        assert "where x < 0" in only(fl.check_gradients(loss), "wrong_gradient").message


@pytest.mark.parametrize("op", ["tanh", "softmax"])
def test_the_step_at_which_a_rule_first_fails(op):
    data = np.abs(normal(50, 2, 3)) + 1
    data[37:40, 1] = -5
    loss, feed = rnn(lambda x, h, w: getattr(fl, op)(x + w * h), data, w=0.1)
    right = fl.registry.lookup(op).rule

    def rule(dy, y, x, **attrs):
        return right(dy, y, x, **attrs) * fl.where(x < 0, 2, 1)

    with fl.override_gradient(op, rule):
        finding = only(fl.check_gradients(loss, feed), "wrong_gradient")
    assert (finding.op.type, finding.step) == (op, 37)


def test_a_fault_in_a_branch_within_a_while_loop():
    def build(w):
        def body(state):
            i, x = state
            return i + 1, fl.cond(i == 2, lambda: fl.sin(x), lambda: x * w)

        return fl.sum(fl.while_loop(lambda state: state[0] < 4, body, (0, w))[1])

    with fl.override_gradient("sin", lambda dy, y, x: dy * y):
        finding = only(fl.check_gradients(model(build, w=normal(3))), "wrong_gradient")
    assert (finding.op.type, finding.step) == ("sin", 2)


@pytest.mark.parametrize("slope", [-0.5, 1.5])
def test_a_slope_outside_the_one_sided_ones_is_a_fault(slope):
    loss = model(lambda w: fl.sum(fl.relu(w)), w=[0, -1, 1])
    with fl.override_gradient("relu", lambda dy, y, x: dy * fl.where(x == 0, slope, x > 0)):
        assert only(fl.check_gradients(loss), "wrong_gradient").elements[0].position == (0,)


@pytest.mark.parametrize("axis", [None, 1])
def test_ties_that_each_get_the_whole_gradient(axis):
    loss = model(lambda w: fl.sum(fl.max(w, axis, keepdims=True)), w=[[5, 2, 5], [1, 3, 2]])
    with fl.override_gradient("max", lambda dy, y, x: dy * (x == y)):
        assert only(fl.check_gradients(loss), "wrong_gradient").mistake == "kink"


def logistic(positive_part):
    return lambda z: positive_part(z) - 0.25 * z + fl.log1p(fl.exp(-abs(z)))


@pytest.mark.parametrize(
    "smooth",
    [
        logistic(fl.relu),
        logistic(lambda z: fl.clip(z, 0, None)),
        lambda z: fl.relu(z) - fl.relu(-z),
        lambda z: fl.where(z == 0, 0, z),
    ],
)
def test_kinks_that_add_up_to_a_smooth_function(smooth):
    alone = model(lambda z: smooth(z), z=0)
    finding = only(fl.check_gradients(alone), "wrong_gradient")
    assert finding.mistake == "kinks_add_up" and finding.op is not None
    beside_a_real_kink = model(lambda z, v: fl.sum(smooth(z) + abs(v)), z=[1, 0, 2], v=[0, 0, 1])
    assert not fl.check_gradients(beside_a_real_kink).ok


def test_second_order_finds_a_rule_that_cannot_be_differentiated():
    loss = model(lambda w: fl.sum(fl.sin(fl.tanh(w))), w=normal(4))
    assert fl.check_gradients(loss, order=2).ok
    with fl.override_gradient("tanh", lambda dy, y, x: dy * fl.stop_gradient(1 - y * y)):
        assert fl.check_gradients(loss).ok
        finding = only(fl.check_gradients(loss, order=2), "wrong_gradient")
    assert finding.op.type == "tanh" and "second derivative" in finding.message


def test_data_is_checked_if_chosen_or_if_there_is_nothing_else():
    with fl.Program():
        x = fl.data("x", (3,))
        bare = fl.sum(fl.tanh(x))
        loss = bare * fl.parameter("w", ())
    feed = {"x": [1, 2, 0.5]}
    with fl.override_gradient("tanh", lambda dy, y, x: dy):
        assert fl.check_gradients(loss, feed).ok
        assert not fl.check_gradients(loss, feed, variables=["x"]).ok
        assert not fl.check_gradients(bare, feed).ok


def test_one_op_on_samples():
    assert fl.check_op(fl.softmax, normal(2, 3), axis=0, order=2).ok
    assert fl.check_op(fl.embedding, normal(3, 2), IDS).ok
    with fl.override_gradient("softmax", lambda dy, y, x: 0 * dy):  # all-ones upstream passes this
        assert not fl.check_op(fl.softmax, normal(2, 3)).ok


def test_the_numbers_behind_a_verdict():
    loss = model(lambda w: fl.sum(fl.tanh(w).named("y")), w=normal(20, 20))
    right = fl.check_gradients(loss)
    with fl.override_gradient("tanh", lambda dy, y, x: 2 * dy * (1 - y * y)):
        wrong = fl.check_gradients(loss, every_element=True)
    assert np.isfinite(right.compare("w").numeric).sum() == 256 and right.compare("w").error < 1e-6
    np.testing.assert_allclose(wrong.compare("w").numeric, wrong.compare("w").analytic / 2, 1e-4)
    assert wrong.compare("w").wrong.all() and wrong.compare_op("y")[0].wrong.all()
    assert right.compare("w").error_by_step()[1].min() < 1e-8
    assert wrong.compare_op("y")[0].error_by_step()[1].min() > 0.4


def test_every_element_of_a_model_large_enough_to_be_compiled():
    def step(x, h, w):
        return fl.dropout(fl.tanh(x + h @ w - fl.stop_gradient(h)), 0.1)

    loss, feed = rnn(step, normal(60, 2, 24), w=0.2 * normal(24, 24))
    right = fl.check_gradients(loss, feed, every_element=True)
    assert right.ok and right.compare("w").error < 1e-5
    with fl.override_gradient("tanh", lambda dy, y, x: dy):
        assert fl.check_gradients(loss, feed, every_element=True).compare("w").wrong.mean() > 0.9


@pytest.mark.parametrize("seed", range(60))
def test_planted_faults(seed):
    trial = next(filter(None, map(trials.faulty, range(seed, 1000, 60))))
    assert trial.blamed, trial.report


def test_a_rule_that_is_wrong_only_for_the_real_upstream_gradient():
    loss = model(lambda w: 1e3 * fl.sum(fl.sin(w)), w=normal(4))
    with fl.override_gradient("sin", lambda dy, y, x: fl.clip(dy, -2, 2) * fl.cos(x)):
        finding = only(fl.check_gradients(loss), "wrong_gradient")
    assert (finding.op.type, finding.mistake) == ("sin", "not_linear")


def test_a_missing_term_is_not_taken_for_repeated_indices():
    with fl.override_gradient("softmax", lambda dy, y, x: dy * y * (1 - y)):
        assert fl.check_op(fl.softmax, normal(2, 3)).findings[0].mistake == "not_mixed"


def test_a_rule_that_is_used_only_inside_the_loss():
    with fl.override_gradient("sin", lambda dy, y, x: 2 * dy * fl.cos(x)), fl.Program():
        x, w = fl.data("x", (3,)), fl.parameter("w", (3,))
        (slope,) = fl.gradients(fl.sum(fl.sin(x * w)), [x])
    finding = only(fl.check_gradients(fl.sum(slope**2), {"x": [1, 2, 3]}), "wrong_gradient")
    assert (finding.op.type, finding.mistake) == ("sin", "factor")


@pytest.mark.parametrize("values", [[1e6, -10, 2], [1e3, -1e-2, 2]])
def test_a_large_slope_does_not_drown_a_wrong_small_one_in_a_reduction(values):
    energy = fl.op(lambda xp, x: xp.sum(x * x))
    energy.gradient(lambda dy, y, x: dy * 2 * abs(x))
    assert only(fl.check_op(energy, values), "wrong_gradient").elements[0].position == (1,)


def test_a_factor_that_starts_at_zero_hides_nothing():
    loss = model(lambda w, gain: fl.sum(fl.sin(w) * gain), w=normal(3), gain=0)
    with fl.override_gradient("multiply", lambda dy, y, a, b: (2 * dy * b, dy * a)):
        assert only(fl.check_gradients(loss), "wrong_gradient").mistake == "factor"


def test_a_rule_that_does_not_run_is_no_silent_pass():
    loss = model(lambda w: fl.cond(w > 0, lambda: w * w, lambda: fl.sin(w)), w=1)
    with fl.override_gradient("sin", lambda dy, y, x: dy):
        (note,) = fl.check_gradients(loss).findings
    assert (note.kind, note.op.type) == ("unresolved", "sin")
