"""`recurrent`: values against plain loops, gradients to second order, and padding."""

from collections import namedtuple

import numpy as np
import pytest

import fluidnb as fl
from tests.core.support import assert_gradients, backward_ops, normal, refused, run, wiring


def doubles(name, *shape):
    return fl.data(name, shape, "float64")


def weights(name, *shape):
    return fl.parameter(name, shape, "float64")


def twice(h):
    return h, h


def test_fluids_averaging_model(program):
    x, boot = doubles("x", 1, 1, 2), doubles("boot", 1, 2)
    outputs, _ = fl.recurrent(lambda x_t, h: twice((h + x_t) / 2), x, boot)
    feed = {"x": normal(1, 1, 2), "boot": normal(1, 2)}
    np.testing.assert_allclose(run(outputs, feed), (feed["x"] + feed["boot"]) / 2)
    for gradient in run(fl.gradients(outputs.mean(), [x, boot]), feed):
        assert (gradient == 0.25).all()


def test_fluids_sigmoid_model(program):
    x, boot = doubles("x", 2, 10, 2), doubles("boot", 10, 2)
    w, u = weights("w", 2, 2), weights("u", 2, 2)
    outputs, last = fl.recurrent(lambda x_t, h: twice(fl.sigmoid(x_t @ w + h @ u)), x, boot)
    feed = {"x": normal(2, 10, 2), "boot": normal(10, 2)}
    expected = [feed["boot"]]
    for x_t in feed["x"]:
        expected.append(1 / (1 + np.exp(-(x_t @ w.value + expected[-1] @ u.value))))
    np.testing.assert_allclose(run(outputs, feed), expected[1:])
    np.testing.assert_allclose(run(last, feed), expected[-1])
    assert_gradients(outputs.mean(), feed, order=2, inputs=[x, boot])


def test_fluids_model_with_two_unchanged_memories(program):
    x, first, second = doubles("x", 2, 1, 2), doubles("m1", 1, 2), doubles("m2", 1, 2)
    outputs, _ = fl.recurrent(lambda x_t, m: (m[0] + x_t + m[1], m), x, (first, second))
    feed = {"x": normal(2, 1, 2), "m1": normal(1, 2), "m2": normal(1, 2, seed=1)}
    np.testing.assert_allclose(run(outputs, feed), feed["m1"] + feed["x"] + feed["m2"])
    found = run(fl.gradients(outputs.mean(), [x, first, second]), feed)
    assert [set(g.flat) for g in found] == [{0.25}, {0.5}, {0.5}]


def test_fluids_running_sum(program):
    x = doubles("x", 2, 1, 2)
    outputs, _ = fl.recurrent(lambda x_t, h: twice(h + x_t), x, fl.zeros((1, 2)))
    feed = {"x": normal(2, 1, 2)}
    np.testing.assert_allclose(run(outputs, feed), feed["x"].cumsum(0))
    assert run(fl.gradients(outputs.mean(), [x])[0], feed)[:, 0, 0].tolist() == [0.5, 0.25]


def test_the_gradient_is_a_reversed_loop_over_a_grad_block(program):
    x, w = fl.data("x", ("time",)), fl.parameter("w", ())
    calls = []

    def step(x_t, h):
        calls.append(h)
        return None, fl.tanh((h * w).named("m") + x_t).named("h")

    _, last = fl.recurrent(step, x, 0.0)
    fl.append_backward(last.named("loss"))
    loop, grad_loop = last.op, backward_ops(program)[-1]
    assert len(calls) == 1
    assert (loop.type, grad_loop.type, grad_loop.forward) == ("recurrent", "recurrent_grad", loop)
    assert (loop.attrs["reverse"], grad_loop.attrs["reverse"]) == (False, True)
    assert program.blocks[1:] == [*loop.blocks, *grad_loop.blocks]
    assert program.blocks[2].forward is program.blocks[1]
    assert wiring(program.blocks[2].ops) == [
        "tanh_grad(h@GRAD@NEXT, h@STEP -> add_0@GRAD)",
        "add_grad(add_0@GRAD -> m@GRAD)",
        "multiply_grad(m@GRAD, state_0@STEP, w -> state_0@GRAD, w@GRAD@BLOCK2)",
        "sum(w@GRAD@SO_FAR, w@GRAD@BLOCK2 -> w@GRAD@TOTAL)",
    ]
    assert [v.name for v in loop.outputs] == ["loss", "h@STEPS", "state_0@STEPS"]


def test_structures_come_back_as_they_went_in(program):
    Pair = namedtuple("Pair", "total count")
    x, y = fl.data("x", ("time",)), fl.data("y", ("time", 2))

    def step(inputs, state):
        total = state.total + inputs[0]
        return {"sum": total, "both": [inputs[1], 7]}, Pair(total, state.count + 1)

    outputs, last = fl.recurrent(step, (x, y), Pair(0.0, 0))
    fetches = [outputs["sum"], *outputs["both"], last.total, last.count]
    found = run(fetches, {"x": [1, 2], "y": [[1, 2], [3, 4]]})
    assert [a.tolist() for a in found] == [[1, 3], [[1, 2], [3, 4]], [7, 7], 3, 2]


def test_reverse_stores_each_result_at_its_own_time(program):
    x = fl.data("x", ("time",))
    outputs, last = fl.recurrent(lambda x_t, h: twice(10 * h + x_t), x, 0.0, reverse=True)
    assert [a.tolist() for a in run([outputs, last], {"x": [1, 2, 3]})] == [[321, 32, 3], 321]


def test_no_steps(program):
    x, w, boot = doubles("x", "time", 2), weights("w", 2), weights("boot", 2)
    outputs, last = fl.recurrent(lambda x_t, h: twice(h * w + x_t), x, boot)
    fetches = [outputs, last, *fl.gradients(last.sum() + outputs.sum(), [w, boot])]
    outputs, *rest = run(fetches, {"x": np.zeros((0, 2))})
    assert outputs.shape == (0, 2)
    np.testing.assert_array_equal(rest, [boot.value, [0, 0], [1, 1]])


def lstm(lengths, reverse):
    x, boot = doubles("x", "time", "batch", 2), doubles("boot", "batch", 3)
    w, b = weights("w", 5, 12), weights("b", 12)

    def step(x_t, state):
        h, c = state
        x_t = x_t / fl.sqrt((x_t * x_t).sum(1, keepdims=True))  # NaN on zeros, as on NaN
        i, f, g, o = fl.split(fl.concatenate([x_t, h], 1) @ w + b, 4, axis=1)
        c = fl.sigmoid(f) * c + fl.sigmoid(i) * fl.tanh(g)
        h = fl.sigmoid(o) * fl.tanh(c)
        return h, (h, c)

    outputs, (h, c) = fl.recurrent(step, x, (boot, fl.zeros(("batch", 3))), lengths, reverse)
    loss = fl.sum(fl.sin(outputs)) + fl.sum(h * c)
    return loss, [outputs, h, *fl.gradients(loss, [x, boot, w])], [x, boot]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("padding", [np.nan, np.inf, 0])
@pytest.mark.parametrize("lengths", [[2, 4, 0, 1], [0, 3, 3], [0, 0], []])
def test_each_padded_row_behaves_as_it_would_alone(reverse, padding, lengths):
    x, boot = normal(4, len(lengths), 2), normal(len(lengths), 3)
    is_padding = np.arange(4)[:, None] >= np.array(lengths)
    x[is_padding] = padding
    with fl.Program():
        _, fetches, _ = lstm(fl.data("n", ("batch",), "int64"), reverse)
    with fl.Program():
        _, alone, _ = lstm(None, reverse)
    outputs, h, dx, dboot, dw = run(fetches, {"x": x, "boot": boot, "n": lengths})
    assert not outputs[is_padding].any() and not dx[is_padding].any()
    total = np.zeros_like(dw)
    for row, n in enumerate(lengths):
        *expected, share = run(alone, {"x": x[:n, [row]], "boot": boot[[row]]})
        found = outputs[:n, [row]], h[[row]], dx[:n, [row]], dboot[[row]]
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-12, equal_nan=False)
        total += share
    np.testing.assert_allclose(dw, total, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("reverse", [False, True])
def test_second_order_with_nan_padding(program, reverse):
    loss, _, inputs = lstm(fl.data("n", ("batch",), "int64"), reverse)
    x = normal(4, 3, 2)
    x[2:, 0] = x[:, 1] = x[3:, 2] = np.nan
    assert_gradients(loss, {"x": x, "boot": normal(3, 3), "n": [2, 0, 3]}, 2, inputs)


def test_padded_ids_may_be_out_of_range(program):
    ids, table = fl.data("ids", ("time", "batch"), "int64"), weights("table", 4, 2)

    def step(id_t, h):
        return twice(h + fl.embedding(table, id_t))

    _, last = fl.recurrent(step, ids, fl.zeros(("batch", 2)), lengths=[1, 2])
    (gradient,) = fl.gradients(last.sum(), [table])
    assert run(gradient, {"ids": [[3, 1], [-99, 3]]})[:, 0].tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize("lengths", [[1, 4], [-1, 2]])
def test_lengths_out_of_range(program, lengths):
    x, n = fl.data("x", ("time", "batch")), fl.data("n", ("batch",), "int64")
    outputs, _ = fl.recurrent(lambda x_t, _: (x_t, ()), x, (), n)
    with refused("length", "from 0 to 3"):
        run(outputs, {"x": np.ones((3, 2)), "n": lengths})


def test_nested_loops_to_third_order(program):
    x, w = doubles("x", "outer", "inner", 2), weights("w", 2, 2)

    def outer(rows, h):
        inner, last = fl.recurrent(lambda r, s: twice(fl.tanh(s @ w + r)), rows, h, reverse=True)
        return inner, last * h

    outputs, last = fl.recurrent(outer, x, w[0])
    assert_gradients(outputs.mean() + last.sum(), {"x": normal(2, 3, 2)}, order=3)


def test_stops_hold_inside_a_step(program):
    x, w = fl.data("x", ("time",)), fl.parameter("w", value=2.0)

    def step(x_t, h):
        return None, (h * 1).named("carried") * w + x_t

    _, last = fl.recurrent(step, x, 1.0)
    whole, truncated = (fl.append_backward(last, None, s)[0][1] for s in ([], ["carried"]))
    assert run([whole, truncated], {"x": [0, 0, 0]}) == [12, 4]


def test_a_parameter_declared_in_the_step_belongs_to_the_program(program):
    x = doubles("x", "time", 2)
    _, last = fl.recurrent(lambda x_t, h: twice(h * weights("w", 2) + x_t), x, fl.ones(2))
    assert [w.name for w in program.parameters] == ["w"]
    assert_gradients(last.sum(), {"x": normal(3, 2)})


def test_gradients_inside_a_step(program):
    x, w = doubles("x", "time", 2), weights("w", 2)

    def descend(x_t, v):
        (slope,) = fl.gradients(fl.sum(fl.sin(v * x_t)), [v])
        return None, v - 0.1 * slope

    _, last = fl.recurrent(descend, x, w)
    feed, expected = {"x": normal(3, 2)}, w.value
    for x_t in feed["x"]:
        expected = expected - 0.1 * x_t * np.cos(expected * x_t)
    np.testing.assert_allclose(run(last, feed), expected)
    assert_gradients(fl.sum(last**2), feed)


def test_a_gradient_inside_a_step_cannot_redraw_an_outer_mask(program):
    w = weights("w", 2)
    dropped = fl.dropout(w)
    with refused("dropout", leaving=program):
        fl.recurrent(lambda *_: (fl.gradients(dropped.sum(), [w]), ()), np.ones(3), ())


def test_each_step_has_its_own_mask_and_backward_uses_it(program):
    x, w = fl.data("x", ("time", 50)), fl.parameter("w", value=np.ones(50, "float32"))
    outputs, _ = fl.recurrent(lambda x_t, _: ((fl.dropout(x_t), fl.dropout(w)), ()), x, ())
    gradients = fl.gradients(outputs[0].sum() + outputs[1].sum(), [x, w])
    first, second, dx, dw = run([*outputs, *gradients], {"x": np.ones((3, 50))})
    assert len({mask.tobytes() for mask in (*first, *second)}) == 6
    np.testing.assert_array_equal(dx, first)
    np.testing.assert_array_equal(dw, second.sum(0))


def test_zeros_take_the_dtype_that_the_step_returns(program):
    doubles("unrelated")
    x = fl.data("x", ("time", 2))
    outputs, last = fl.recurrent(lambda x_t, h: twice(h + x_t), x, fl.zeros(2))
    assert outputs.dtype == last.dtype == run(last, {"x": np.ones((2, 2))}).dtype == "float32"


@pytest.mark.parametrize("declared_first", [True, False])
@pytest.mark.parametrize("lengths", [None, [3, 3]])
def test_a_float64_state_is_not_rounded_to_float32_inputs(program, declared_first, lengths):
    x = fl.data("x", (3, 2, 2))
    if declared_first:
        weights("w", 4, 2)

    def step(x_t, h):
        both = fl.cond(True, lambda: fl.concatenate([x_t, h], 1), lambda: fl.zeros((2, 4), "f4"))
        return twice(fl.tanh((both * 0.1) @ weights("w", 4, 2)))

    _, last = fl.recurrent(step, x, fl.zeros((2, 2)), lengths)
    feed, expected = {"x": normal(3, 2, 2).astype("float32")}, np.zeros((2, 2))
    for x_t in feed["x"]:
        expected = np.tanh(np.concatenate([x_t, expected], 1) * 0.1 @ program.var("w").value)
    np.testing.assert_allclose(run(last, feed), expected, 1e-13)
    assert_gradients(last.sum(), feed, order=2)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x_t, h: h, "(output, next_state)"),
        (lambda x_t, h: None, "(output, next_state)"),
        (lambda x_t, h: (h, (h, h)), "structure"),
        (lambda x_t, h: (h, h[:, :1]), "float32[batch, 1]"),
        (lambda x_t, h: (h, h > 0), "bool[batch, 2]"),
        (lambda x_t, h: (h, h.astype("float64")), "float64[batch, 2]"),
        (lambda x_t, h: (h[h > 0], h), "size it decides"),
        (lambda x_t, h: (h, h @ fl.parameter("w", (3, 3))), "matmul"),
        (lambda x_t, h: ("text", h), "real numbers"),
        (lambda x_t, h, c: (h, h), "one tuple"),
        (None, "Pass the function"),
    ],
)
def test_a_bad_step_leaves_no_trace(program, step, message):
    x, boot = fl.data("x", ("time", "batch", 2)), fl.data("boot", ("batch", 2))
    with refused(message, leaving=program):
        fl.recurrent(step, x, boot)


def test_bad_operands(program):
    x, other = fl.data("x", ("time", "batch")), fl.data("other", ("steps", "batch"))
    n, rows = fl.data("n", ("batch",), "int64"), fl.data("rows", ("rows",), "int64")
    h = fl.zeros("batch")
    for inputs, state, options, message in [
        ((x, other), h, {}, "same length"),
        ((), h, {}, "one or more inputs"),
        (x, None, {}, "neither"),
        (x, h, {"lengths": h}, "integers"),
        (x, h, {"lengths": rows}, "batch"),
        (x, 0.0, {"lengths": n}, "each state"),
        (x, h, {"reverse": "no"}, "True or False"),
    ]:
        with refused(message, leaving=program):
            fl.recurrent(lambda x_t, h: (h, h), inputs, state, **options)


def test_a_steps_variable_cannot_be_used_outside_it(program):
    kept = []

    def step(x_t, h):
        kept.append(fl.tanh(x_t + h))
        return twice(kept[0])

    _, last = fl.recurrent(step, fl.data("x", ("time",)), 0.0)
    (hidden,) = kept
    for use in (
        lambda: hidden + 1,
        lambda: run(hidden, {"x": [1]}),
        lambda: fl.gradients(last, [hidden]),
        lambda: fl.cond(True, lambda: hidden, lambda: last),
    ):
        with refused("only inside the recurrent", "fl.trace", leaving=program):
            use()


def test_a_variable_from_a_failed_step_is_refused(program):
    kept = []
    x = fl.data("x", ("time",))
    with pytest.raises(ZeroDivisionError):
        fl.recurrent(lambda x_t, h: kept.append(fl.parameter("w", ())) or 1 / 0, x, 0.0)
    with refused("`w`", "failed", leaving=program):
        kept[0] * x
