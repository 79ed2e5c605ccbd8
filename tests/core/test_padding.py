"""With `lengths`, a step gives what it would if each step's batch held only the real rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fluidnb as fl
from tests.core.support import assert_gradients, normal, run

LENGTHS = np.array([2, 0, 4, 3, 4])
TIME, BATCH, WIDTH = 4, len(LENGTHS), 3


def _batch_norm(z):
    ones = np.ones(z.shape[1])
    return fl.batch_norm(z, 2 * ones, ones, 0 * ones, ones, statistics="batch")


# Each takes a step's rows and the same rows of an outer array, which is NaN in the empty row.
STEPS = {
    "scaled": lambda z, outer: z * outer,
    "a domain of its own": lambda z, outer: fl.log(z[:, :1] ** 2 + 1e-3) / outer,
    "joined": lambda z, outer: fl.concatenate([z, outer], 1)[:, 1 : 1 + z.shape[1]] ** 2,
    "in a branch": lambda z, outer: fl.cond(z.max() > -99, lambda: z * outer, lambda: z),
    "looked up": lambda z, outer: z * fl.take_along_axis(outer, fl.argmax(z, 1)[:, None], 1),
    "batch_norm": lambda z, outer: _batch_norm(z),
    "sum": lambda z, outer: z + 0.1 * z.sum(),
    "mean": lambda z, outer: z - z.mean(0),
    "max": lambda z, outer: z - z.max(0),
    "var": lambda z, outer: z * z.var(0, ddof=1, keepdims=True),
    "std": lambda z, outer: z * z.std(),
    "prod": lambda z, outer: z + z.prod(0),
    "norm": lambda z, outer: z / fl.norm(z),
    "cumsum": lambda z, outer: z.cumsum(0),
    "log_softmax": lambda z, outer: fl.log_softmax(z, 0) ** 2,
    "standardize": lambda z, outer: fl.standardize(z, 0),
}


@pytest.mark.parametrize(("batch", "width"), [("batch", WIDTH), (BATCH, WIDTH), (BATCH, BATCH)])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_sees_only_the_real_rows(name, batch, width):
    sequence, outer = normal(TIME, BATCH, width), 2 + np.sin(normal(BATCH, width))
    sequence[np.arange(TIME)[:, None] >= LENGTHS] = outer[LENGTHS == 0] = np.nan

    def following(x_t, h, outer):
        w = fl.parameter("w", (width, width), "float64")
        return fl.tanh(STEPS[name](x_t @ w + h, outer))

    with fl.Program():
        x, fed = (
            fl.data("x", (TIME, batch, width), "float64"),
            fl.data("outer", (batch, width), "float64"),
        )
        start = fl.zeros((batch, width))
        _, last = fl.recurrent(lambda x_t, h: (None, following(x_t, h, fed)), x, start, LENGTHS)
        loss = fl.sum(fl.sin(last))

    expected = np.zeros((BATCH, width))
    for t in range(TIME):
        real = t < LENGTHS
        with fl.Program():
            arrays = sequence[t, real], expected[real], outer[real]
            expected[real] = run(following(*(fl.constant(a, "float64") for a in arrays)))
    feed = {"x": sequence, "outer": outer}
    assert_allclose(run(last, feed), expected, atol=1e-12)
    assert_gradients(loss, feed, order=2)


def test_a_step_may_index_the_padded_sequence_itself(program):
    sequence = np.where(np.arange(TIME)[:, None] < LENGTHS, normal(TIME, BATCH), np.nan)
    x, w = fl.data("x", ("time", "batch"), "float64"), fl.parameter("w", (), "float64")
    times = fl.broadcast_to(fl.arange(x.shape[0])[:, None], x.shape)
    outputs, _ = fl.recurrent(
        lambda t, _: (fl.sin(w * x[t, fl.arange("batch")]), None), times, None, LENGTHS
    )
    assert_gradients(outputs.sum(), {"x": sequence})


def test_running_statistics_leave_padded_rows_out(program):
    x = fl.data("x", ("time", "batch", 1))
    outputs, _ = fl.recurrent(
        lambda x_t, _: (fl.layers.batch_norm(x_t, momentum=0, name="norm"), None),
        x,
        None,
        [1, 2, 2],
    )
    feed = {"x": np.array([[5, 5, 5], [np.nan, 1, 3]])[..., None]}
    run(fl.optimizer.SGD().minimize(outputs.sum()), feed)
    assert program.var("norm/mean").value == 2 and program.var("norm/variance").value == 2
