"""Gradient faults that other frameworks have had, and the corners where they disagree."""

import math

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import fluidnb as fl
from tests.ops.support import evaluate, value_and_gradients


def tanh_slope_squared(x, w):
    return fl.gradients(fl.tanh(w * x), [x])[0] ** 2


def assigned(x, v):
    h = 3 * x
    return fl.where(np.arange(2) == 1, h * v, h) ** 2


def last_square(s, w):
    return fl.recurrent(lambda _, s: (s * s, s * w), fl.arange(3), s)[0][-1]


def logistic(positive_part):
    return lambda z: positive_part(z) - 0.25 * z + fl.log1p(fl.exp(-abs(z)))


ROW = np.array([1, 2, 3, 4])
# A function, its inputs, and the gradient of its sum for each.
CASES = {
    "broadcast": (lambda a, b: (a * b) ** 2, [[[1], [2]], [1, 2, 3]], [[[28], [56]], [10, 20, 30]]),
    "twice in matmul": (lambda x: (x @ x.T) * ROW.reshape(2, 2), [[[2], [-3]]], [[[-11], [-14]]]),
    "twice in multiply": (lambda x: x * x, [[3, -2]], [[6, -4]]),
    "twice in einsum": (lambda x: fl.einsum("i,i,i", x, x, x), [[3, -2]], [[27, 12]]),
    "twice in concatenate": (lambda x: fl.concatenate([x, x]) * ROW, [[3, -2]], [[4, 6]]),
    "repeated index": (lambda x: x[[2, 0, 2, 2]] * ROW, [[10, 20, 30]], [[2, 0, 8]]),
    "repeated, from the end": (lambda x: x[[2, 0, -1, -1]] * ROW, [[10, 20, 30]], [[2, 0, 8]]),
    "repeated pair": (lambda x: x[[0, 0], [1, 1]], [[[1, 2]]], [[[0, 2]]]),
    "tied max": (fl.max, [[5, 2, 5]], [[0.5, 0, 0.5]]),
    "tied min": (fl.min, [[2, 2, 5]], [[0.5, 0.5, 0]]),
    "tied with itself": (lambda s: fl.max(fl.stack([s, s])), [3], [1]),
    "tied along an axis": (lambda x: fl.max(x, axis=0), [[5, 2, 5]], [[1, 0, 0]]),
    "tied maximum": (fl.maximum, [1, 1], [0.5, 0.5]),
    "tied pool": (fl.max_pool2d, [np.ones((1, 1, 2, 2))], [[[[[1, 0], [0, 0]]]]]),
    "power at 0": (fl.power, [[0, 0, 3], [2, 1, 2]], [[0, 1, 6], [0, 0, 9.887510598]]),
    "0 ** 0.0": (lambda x: x**0.0, [0], [0]),
    "0 ** 0": (fl.power, [0, 0], [0, 0]),
    "assignment": (assigned, [[1, 2], 5], [[18, 900], 360]),
    "unused output": (lambda x: fl.split(x, 3)[1] ** 2, [[1, 2, 3, 4, 5, 6]], [[0, 0, 6, 8, 0, 0]]),
    "double gradient": (tanh_slope_squared, [0.5, 2], [-4.298521438, -0.3691165691]),
    "last pass only": (last_square, [1.5, 2], [48, 72]),
    "logistic by maximum": (logistic(lambda z: fl.maximum(z, 0)), [0], [0.25]),
    "logistic by relu": (logistic(fl.relu), [0], [-0.25]),
    "logistic by clip": (logistic(lambda z: fl.clip(z, 0)), [0], [0.75]),
    "logistic built in": (lambda z: fl.sigmoid_cross_entropy(z, 0.25), [0], [0.25]),
    "softplus at 0": (fl.softplus, [0], [0.5]),
    "logaddexp at a tie": (fl.logaddexp, [0, 0], [0.5, 0.5]),
    "abs at 0": (abs, [0], [0]),
    "relu at 0": (fl.relu, [0], [0]),
    "elu at 0": (fl.elu, [0], [1]),
    "leaky_relu at 0": (lambda x: fl.leaky_relu(x, 0.01), [0], [0.01]),
    "clip at its bounds": (lambda x: fl.clip(x, 0, 1), [[0, 1]], [[1, 1]]),
    "sqrt at 0": (fl.sqrt, [0], [inf]),
    "norm at 0": (fl.norm, [[0, 0]], [[0, 0]]),
    "norm squared at 0": (lambda x: fl.norm(x) ** 2, [[0, 0]], [[0, 0]]),
    "std of equal elements": (fl.std, [[0.1, 0.1, 0.1]], [[0, 0, 0]]),
    "clipped arccos": (lambda x: fl.arccos(fl.clip(x, -1, 1)), [1.0000001], [0]),
    "soft_relu is masked by x": (
        lambda x: fl.soft_relu(x, 2),
        [[1.9, -3, 3]],
        [[0.869891526, 0, 0]],
    ),
    "rounding at 0": (lambda x: x + fl.floor(x) + fl.ceil(x) + fl.round(x), [0], [1]),
    "product with a zero": (fl.prod, [[2, 0, 3]], [[0, 6, 0]]),
    "product with two zeros": (fl.prod, [[0, 2, 0]], [[0, 0, 0]]),
    "running product with a zero": (fl.cumprod, [[2, 0, 3]], [[1, 8, 0]]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    function, inputs, expected = CASES[name]
    for gradient, wanted in zip(value_and_gradients(function, *inputs)[1:], expected, strict=True):
        assert gradient.shape == np.shape(wanted)
        assert_allclose(gradient, wanted, rtol=1e-9)


def test_assigning_into_a_variable_is_refused():
    with fl.Program(), pytest.raises(fl.Error, match="cannot be assigned into"):
        fl.data("x", 2)[1] = 0


def test_a_product_with_zeros_is_right_to_second_order():
    def hessian(x):
        (slopes,) = fl.gradients(fl.prod(x), [x])
        return fl.stack([fl.gradients(slope, [x])[0] for slope in slopes])

    assert_array_equal(evaluate(hessian, [0.0, 2, 0]), [[0, 0, 2], [0, 0, 0], [2, 0, 0]])


def test_two_backward_passes_in_one_program_stay_apart():
    def both(x):
        shared = fl.exp(x)
        return [fl.gradients(loss, [x])[0] for loss in (shared * 2, shared * x)]

    assert_allclose(evaluate(both, 1.0), [2 * np.e, 2 * np.e])
    assert_allclose(evaluate(both, 0.0), [2, 1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "x", "value", "gradient"),
    [
        (lambda z: fl.softmax_cross_entropy(z, 0), [0, 800], 800, [-1, 1]),
        (lambda z: fl.softmax_cross_entropy(z, 1), [0, 1e30], 0, [0, 0]),
        (lambda z: fl.softmax_cross_entropy(z, 1), [-inf, 3], 0, [0, 0]),
        (lambda z: fl.softmax_cross_entropy(z, 1), [1e8, 1e8], np.log(2), [0.5, -0.5]),
        (lambda z: fl.softmax_cross_entropy(z, [0.0, 1]), [-inf, 3], 0, [0, 0]),
        (lambda z: fl.log_softmax(z)[0], [0, 800], -800, [1, -1]),
        (lambda z: fl.softmax(z)[1], [-800, 800], 1, [0, 0]),
        (lambda z: fl.masked_softmax(z, [True, False])[0], [-1e30, nan], 1, [0, 0]),
        (lambda z: fl.masked_softmax(z, [False, False]), [1, 2], 0, [0, 0]),
        (lambda z: fl.kl_divergence(fl.log_softmax(z), [0.0, 1]), [-inf, 0], 0, [0, 0]),
        (lambda z: fl.sigmoid_cross_entropy(z, 1), [-800, 800], 800, [-1, 0]),
        (lambda p: fl.binary_cross_entropy(p, [0, 1]), [0, 1], 0, [0, 0]),
        (fl.logsumexp, [1e4, 1e4, -inf], 1e4 + np.log(2), [0.5, 0.5, 0]),
        (lambda z: fl.logaddexp(z, 0), [-inf, 800], 800, [0, 1]),
        (fl.sigmoid, [-800, 800], 1, [0, 0]),
        (fl.tanh, [-800, 800], 0, [0, 0]),
        (fl.logsigmoid, [-800, 800], -800, [1, 0]),
        (fl.soft_relu, [-800, 800], 40, [0, 0]),
        (fl.elu, [-800, 800], 799, [0, 1]),
        *[(f, [-1e4, 1e4], 1e4, [0, 1]) for f in (fl.softplus, fl.silu, fl.gelu, fl.mish)],
        (lambda z: fl.gelu(z, approximate=True), [-1e4, 1e4], 1e4, [0, 1]),
    ],
)
def test_extreme_logits(function, x, value, gradient, dtype):
    found, slope = value_and_gradients(function, x, dtype=dtype)
    assert_allclose(found, value, rtol=1e-6, atol=1e-12)
    assert_allclose(slope, gradient, rtol=1e-6, atol=1e-12)


IN_PLACE = "sigmoid exp relu tanh sqrt reciprocal ceil floor relu6 hard_sigmoid soft_relu"
NEEDS_INPUT = """logsigmoid softplus softsign tanh_shrink abs log square sin cos brelu leaky_relu
elu pow stanh swish softshrink hard_shrink thresholded_relu"""


def test_which_of_fluids_activations_run_in_place():
    assert all(map(fl.registry.is_in_place, IN_PLACE.split()))
    assert fl.registry.is_in_place("round")  # Fluid's did not, though it has no gradient either
    # At its default factor of 1, pow reads x only for its shape.
    assert {*filter(fl.registry.is_in_place, NEEDS_INPUT.split())} <= {"pow"}


@pytest.mark.parametrize("name", [*IN_PLACE.split(), *NEEDS_INPUT.split(), "round", "gelu", "erf"])
def test_no_activation_hides_a_nan(name):
    assert np.isnan(evaluate(getattr(fl, name), nan))


@pytest.mark.parametrize(("dtype", "error"), [("float32", 5e-7), ("float64", 1e-14)])
def test_erf_is_accurate_everywhere(dtype, error):
    x = np.concatenate([np.linspace(-7, 7, 2000), np.logspace(-30, 0, 50), [inf]]).astype(dtype)
    assert_allclose(evaluate(fl.erf, x), [math.erf(v) for v in x], rtol=error)


def test_logarithms_of_powers_are_whole():
    assert_array_equal(evaluate(fl.log10, 10.0 ** np.arange(16)), np.arange(16))
    assert_array_equal(evaluate(fl.log2, 2.0 ** np.arange(60)), np.arange(60))
