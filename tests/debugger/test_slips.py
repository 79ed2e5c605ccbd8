"""A rule with one slip is told what to change."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fluidnb as fl
from benchmarks.planted.slips import Case, check
from fluidnb.program.formula import expression

ROW = "axis=-1, keepdims=True"
TANH = Case("x", "xp.tanh(x)", "dy * (1 - y * y)", [])
BELL = Case("x, b", "xp.exp(-((x - b) ** 2) / 2)", "-dy * y * (x - b), dy * y * (x - b)", [])
GATE = Case("x, g", "x * xp.tanh(g)", "dy * fl.tanh(g), dy * x * (1 - fl.tanh(g) ** 2)", [])
HUBER = Case(
    "x",
    "xp.where(xp.abs(x) < 0.5, x * x, xp.abs(x) - 0.25)",
    "dy * fl.where(fl.abs(x) < 0.5, 2 * x, fl.sign(x))",
    [],
)
SPREAD = f"fl.sqrt(fl.var(x, {ROW}) + 1e-5)"
NORM = Case(
    "x",
    f"(x - xp.mean(x, {ROW})) / xp.sqrt(xp.var(x, {ROW}) + 1e-5)",
    f"(dy - fl.mean(dy, {ROW}) - y * fl.mean(dy * y, {ROW})) / {SPREAD}",
    [],
)
DENSE = Case("x, w", "xp.tanh(x @ w)", "(dy * (1 - y * y)) @ w.T, x.T @ (dy * (1 - y * y))", [])
PRODUCT = Case("x, w", "x @ w", "dy @ w.T, x.T @ dy", [])
SILU = Case(
    "x", "x / (1 + xp.exp(-1.7 * x))", "dy * (fl.sigmoid(1.7 * x) * (1 - 1.7 * y) + 1.7 * y)", []
)
SUMS = Case("x", "xp.cumsum(x, -1)", "fl.flip(fl.cumsum(fl.flip(dy, -1), -1), -1)", [])


@pytest.mark.parametrize(
    ("case", "right", "typed", "mistake", "words"),
    [
        (TANH, "y * y", "x * x", "wrong_operand", "has `x` where it needs `y` (the op's output)"),
        (TANH, "y * y", "y", "wrong_operation", "has `y` where it needs `y ** 2`"),
        (TANH, "dy *", "dy /", "wrong_operation", "needs `dy * (1 - y * y)`"),
        (TANH, "(1 - y * y)", "1 - y * y", "wrong_operation", "needs `dy * (1 - y * y)`"),
        (TANH, " * (1 - y * y)", "", "missing_chain", "is `dy` unchanged"),
        (DENSE, "(dy * (1 - y * y))", "dy", "missing_chain", "the derivative of `tanh(x @ w)`"),
        (DENSE, "w.T", "w", "wrong_operation", "has `w` where it needs `w.T`"),
        (PRODUCT, "w.T", "w", "transposed", "It has `w` where it needs `w.T`."),
        (BELL, "y * (x - b)", "y", "stray_factor", "needs `-dy * y * (x - b)`"),
        (BELL, "y * (x - b)", "(x - b)", "missing_chain", "`exp(-(x - b) ** 2 / 2)`"),
        (GATE, "fl.tanh(g) ** 2", "y**2", "wrong_operand", "has `y` where it needs `tanh(g)`"),
        (HUBER, "fl.abs(x)", "x", "region", "has `x < 0.5` where it needs `abs(x) < 0.5`"),
        (HUBER, "0.5", "1", "elements", "where it needs `abs(x) < 0.5`"),
        (SILU, "1.7 * x", "x", "wrong_constant", "has `x` where it needs `1.7 * x`"),
        (NORM, f" - fl.mean(dy, {ROW})", "", "missing_term", f"`mean(x, {ROW})` as a constant"),
        (NORM, "dy * y, axis=-1", "dy * y, axis=0", "wrong_axis", f"needs `mean(dy * y, {ROW})`"),
        (NORM, "mean(dy * y", "sum(dy * y", "wrong_operation", f"needs `mean(dy * y, {ROW})`"),
        (NORM, "fl.sqrt", "", "wrong_operation", f"needs `sqrt(var(x, {ROW}) + 1e-05)`"),
        (DENSE, "x.T", "y.T", "wrong_operand", "for `w` has `y.T` where it needs `x.T`"),
        (SUMS, SUMS.rule, "fl.cumsum(dy, -1)", "transposed", "through the op forwards"),
    ],
)
def test_a_slip_is_named(case, right, typed, mistake, words):
    assert check(case).ok
    finding = check(case, (right, typed)).findings[0]
    assert finding.mistake == mistake and words in finding.message


def test_a_factor_that_depends_on_the_data_is_traced_to_its_slip():
    length = fl.op(name="length")(lambda xp, x: xp.linalg.norm(x))
    length.gradient(lambda dy, y, x: dy * x / y**2)
    finding = fl.check_op(length, np.linspace(-2, 1, 8)).findings[0]
    assert finding.mistake == "factor" and "has `y ** 2` where it needs `y`" in finding.message


def gated(xp, x, h, w, u):
    z, c = 1 / (1 + xp.exp(-(x + h @ w))), xp.tanh(x + h @ u)
    return z * h + (1 - z) * c


GATED_RULE = """
def rule(dy, y, x, h, w, u):
    z, c = fl.sigmoid(x + h @ w), fl.tanh(x + h @ u)
    dz = dy * (h - c) * z * (1 - z)
    dc = dy * (1 - z) * (1 - c * c)
    return dz + dc, dy * z + dz @ w.T + dc @ u.T, h.T @ dz, h.T @ dc
"""


@pytest.mark.parametrize(
    ("right", "typed", "words"),
    [
        ("h - c", "h + c", "has `h + c` where it needs `h - c`"),
        ("dy * z + ", "", "treats the `h` in `z * h` as a constant"),
        ("h.T @ dc", "h.T @ dz", "has `dz` where it needs `dc`"),
        ("dz + dc,", "dc,", "treats `z = 1 / (1 + exp(-(x + h @ w)))` as a constant"),
        ("z * (1 - z)", "z", "where it needs `dy * (h - c) * z * (1 - z)`"),
        ("dy * (1 - z)", "dy * z", "has `dy * z` where it needs `dy * (1 - z)`"),
    ],
)
def test_a_fused_cell_is_explained_in_its_own_names_though_its_first_state_is_zero(
    right, typed, words
):
    names, op = {"fl": fl}, fl.op(gated)
    exec(GATED_RULE.replace(right, typed), names)
    op.gradient(names["rule"])
    with fl.Program():
        frames, (v, w, u) = fl.data("x", (6, 3, 4)), (fl.parameter(n, (4, 4)) for n in "vwu")
        states, _ = fl.recurrent(lambda x, h: [op(x @ v, h, w, u)] * 2, frames, fl.zeros((3, 4)))
    feed = {"x": np.random.default_rng(0).normal(size=(6, 3, 4))}
    assert words in fl.check_gradients(fl.mean(states**2), feed).findings[0].message


def test_an_approximation_is_given_its_size():
    smooth = fl.op(name="smooth")(lambda xp, x: xp.sin(x))
    smooth.gradient(lambda dy, y, x: dy * (1 - x**2 / 2 + x**4 / 24))
    finding = fl.check_op(smooth, np.linspace(0.7, 1, 8)).findings[0]
    percent = float(re.search(r"off by up to (.*)%", finding.headline)[1])
    assert finding.mistake == "unknown" and 0.18 / 3 < percent < 0.18 * 3  # dy varies threefold


def test_two_slips_get_no_false_repair():
    finding = check(TANH, ("1 - y * y", "fl.cos(3 * x) + y")).findings[0]
    assert finding.mistake == "unknown"


def test_the_words_use_the_names_that_the_rule_gave_its_arguments():
    squash = fl.op(name="squash")(lambda xp, z: xp.tanh(z))
    squash.gradient(lambda grad, z, out: grad * (1 - out**2))  # the output comes first
    headline = fl.check_op(squash, np.linspace(-2, 1, 8)).findings[0].headline
    assert headline.endswith("has `out` where it needs `z` (the op's output).")


def test_one_of_several_outputs_is_named():
    polar = fl.op(name="polar")(lambda xp, r, a: (r * xp.cos(a), r * xp.sin(a)))
    polar.gradient(lambda g, y, r, a: (g[0] * fl.cos(a) + g[1] * fl.sin(a), g[1] * y[0] - g[0] * r))
    finding = fl.check_op(polar, np.linspace(1, 2, 5), np.linspace(-1, 2, 5)).findings[0]
    assert "has `r` where it needs `y[1]`" in finding.message


def test_too_few_values_get_no_repair_that_fits_by_chance():
    square = fl.op(name="square")(lambda xp, x: x * x)
    square.gradient(lambda dy, y, x: dy * (x + 1))  # x + 2 would fit at 2
    finding = fl.check_op(square, [2.0, 2.0]).findings[0]
    assert "needs" not in " ".join([finding.headline, *finding.details])


def test_an_edit_that_would_make_a_huge_array_is_not_tried():
    centre = fl.op(name="centre")(lambda xp, x: xp.sin(x) - xp.mean(x))
    centre.gradient(lambda dy, y, x: dy * fl.exp(fl.cos(3 * x)) * x - fl.mean(dy))
    column = np.random.default_rng(0).normal(size=(30_000, 1))  # its transpose broadcasts with it
    assert fl.check_op(centre, column).findings[0].mistake == "unknown"


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda dy, y, x: dy * (1 - x * x), "has the input `x` where it needs the output"),
        (lambda dy, y, x: dy / np.cosh(y) ** 2, "has the output where it needs the input `x`"),
        (lambda dy, y, x: dy + 0, "is `dy` unchanged"),
    ],
)
def test_a_rule_that_cannot_be_read_is_judged_from_outside(rule, words):
    squash = fl.op(name="squash")(lambda xp, x: np.tanh(np.asarray(x)))
    hidden = fl.op(name="hidden")(lambda xp, dy, y, x: rule(*map(np.asarray, (dy, y, x))))
    squash.gradient(lambda dy, y, x: hidden(dy, y, x))
    assert words in fl.check_op(squash, np.linspace(-2, 1, 8)).findings[0].headline


TEXTS = st.recursive(
    st.sampled_from(["a", "b", "(-2.5 * a)", "(3 + b)"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*/@"), inner)
        | st.builds(str.format, st.sampled_from(["(-{})", "({} ** 2)", "{}.T", "tanh({})"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(TEXTS)
def test_a_formula_reads_back_as_the_same_values(text):
    arrays = dict(zip("ab", np.random.default_rng(0).uniform(1, 2, (2, 3, 3)), strict=True))
    with fl.Program():
        variables = {name: fl.data(name, (3, 3)) for name in arrays}
        printed = expression(eval(text, variables | {"tanh": fl.tanh}), {})
    if "..." not in printed:
        with np.errstate(all="ignore"):
            found, wanted = (eval(t, arrays | {"tanh": np.tanh}) for t in (printed, text))
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("kernel", "right"),
    [
        (lambda xp, x: xp.tanh(x), lambda dy, y: dy * (1 - y * y)),  # near 0, y is nearly x
        (lambda xp, x: x - x.mean(), lambda dy, y: dy - dy.mean()),  # its Jacobian is symmetric
    ],
)
def test_a_small_error_is_not_taken_for_a_slip_that_changes_as_little(kernel, right):
    op = fl.op(name="nearly")(kernel)
    op.gradient(lambda dy, y, x: right(dy, y) * (1 + 2e-4 * fl.cos(999 * x)) + 5e-5 * dy)
    assert fl.check_op(op, np.linspace(-0.01, 0.02, 9)).findings[0].mistake == "unknown"
