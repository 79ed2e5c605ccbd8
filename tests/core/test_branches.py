"""`cond` and `while_loop`."""

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.program.program import MAX_BLOCK_DEPTH
from tests.core.support import assert_gradients, normal, refused, run, snapshot


def test_the_branch_not_taken_gives_zero_and_never_nan(program):
    x = fl.data("x", ())
    a, b = fl.parameter("a", value=2.0), fl.parameter("b", value=3.0)
    y = fl.cond(x > 0, lambda: a * fl.sqrt(x), lambda: b * fl.log(-x))
    da, db, dx = fl.gradients(y, [a, b, x])
    fetches = [y, da, db, dx, *fl.gradients(dx, [x])]
    for _ in range(2):  # nothing is left over from the run before
        assert run(fetches, {"x": 4}) == [4, 2, 0, 0.5, -1 / 16]
        assert run(fetches, {"x": -1}) == [0, 0, 0, -3, -3]
    assert da.op.type == "cond_grad" and da.op.forward is y.op


def test_the_branch_not_taken_is_not_computed(program):
    x, i = fl.data("x", ("n",)), fl.data("i", (), "int64")
    y = fl.cond(i < x.shape[0], lambda: x[i], lambda: -1)
    assert [run(y, {"x": [5, 6], "i": i}) for i in (1, 7)] == [6, -1]


def test_a_guard_in_a_loop_still_guards_work_that_no_step_changes(program):
    x, i = fl.data("x", ("n",)), fl.data("i", (), "int64")
    outputs, _ = fl.recurrent(
        lambda x_t, _: (fl.cond(i < x.shape[0], lambda: x[i], lambda: x_t), ()), x, ()
    )
    assert run(outputs, {"x": [5, 6], "i": 7}).tolist() == [5, 6]


def test_branches_return_structures_and_promote(program):
    p, x = fl.data("p", (1,), "int32"), fl.data("x", (2,))
    wide = fl.data("wide", (), "float64")
    a, (b, c) = fl.cond(p, lambda: (x, [1, wide]), lambda: (fl.zeros(2), [0.5, x[0]]))
    assert [v.dtype.name for v in (a, c)] == ["float32", "float64"]
    found = run([a, b, c], {"p": [0], "x": [3, 4], "wide": 1})
    assert [v.tolist() for v in found] == [[0, 0], 0.5, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: fl.cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda x: fl.cond(True, lambda: x, lambda: (x, x)), "same structure"),
        (lambda x: fl.cond(True, lambda: None, lambda: None), "same structure"),
        (lambda x: fl.cond(True, lambda: x, lambda: x[0]), "float32[2] and float32[]"),
        (lambda x: fl.cond(True, lambda: x, lambda: x > 0), "same type"),
        (lambda x: fl.cond(True, x, x), "Pass the function"),
        (lambda x: fl.cond(True, lambda y: y, lambda: x), "if_true()"),
        (lambda x: fl.while_loop(lambda s: s > 0, lambda s: s, x), "one element"),
        (lambda x: fl.while_loop(lambda s: True, lambda s: s[:1], x), "must match"),
        (lambda x: fl.while_loop(lambda s: True, lambda s: (s, s), x), "structure"),
        (lambda x: fl.while_loop(lambda s: True, lambda s: s, ()), "at least one"),
        (lambda x: fl.while_loop(lambda s: True, lambda s: s, x, -1), "max_iterations"),
    ],
)
def test_mistakes(program, make, message):
    x = fl.data("x", (2,))
    with refused(message):
        make(x)
    assert len(program.blocks) == 1 and program.current_block is program.blocks[0]


@pytest.mark.parametrize("n", [0, 1, 4])
def test_the_trip_count_is_decided_at_run_time(program, n):
    x, count = fl.data("x", (), "float64"), fl.data("count", (), "int64")
    _, power = fl.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))
    (first,) = fl.gradients(power, [x])
    (second,) = fl.gradients(first, [x])
    found = run([power, first, second], {"x": 2, "count": n})
    assert found == [2**n, n * 2 ** (n - 1), n * (n - 1) * 2 ** (n - 2)]


def test_the_test_may_read_the_differentiated_state(program):
    a = fl.data("a", (), "float64")
    root = fl.while_loop(lambda r: abs(r * r - a) > 1e-14, lambda r: (r + a / r) / 2, a)
    np.testing.assert_allclose(run([root, *fl.gradients(root, [a])], {"a": 9}), [3, 1 / 6])


@pytest.mark.parametrize("outer", ["cond", "while_loop", "recurrent"])
@pytest.mark.parametrize("inner", ["cond", "while_loop", "recurrent"])
def test_each_nests_in_each(program, outer, inner):
    x, w = fl.data("x", ("time", 2), "float64"), fl.parameter("w", (2, 2), "float64")

    def nest(kind, body, h, clock):
        if kind == "cond":
            return fl.cond(clock % 2 == 0, lambda: body(h, clock), lambda: h * w[0])
        if kind == "while_loop":
            state = fl.while_loop(
                lambda s: s[0] < clock, lambda s: (s[0] + 1, body(s[1], s[0])), (0, h)
            )
            return state[1]
        inputs = x, fl.arange(x.shape[0])
        return fl.recurrent(lambda i, h: (None, body(h + i[0], i[1])), inputs, h)[1]

    def middle(h, clock):
        return nest(inner, lambda h, _: fl.sin(h @ w + 1), h, clock)

    y = nest(outer, middle, w[1], fl.data("clock", (), "int64"))
    assert_gradients(y.sum(), {"x": normal(3, 2), "clock": 4}, order=2, inputs=[x])


def test_the_iteration_limit_can_be_raised(program):
    n = fl.data("n", (), "int64")
    limited = fl.while_loop(lambda i: i < n, lambda i: i + 1, 0, max_iterations=5)
    assert run(limited, {"n": 5}) == 5
    with refused("while_loop", "5 iterations", "max_iterations", "limited = fl.while_loop"):
        run(limited, {"n": 6})
    with refused("100,000 iterations"):
        run(fl.while_loop(lambda i: True, lambda i: i, n), {"n": 0})


def test_an_endless_loop_can_be_interrupted(program):
    calls = []

    @fl.op(shape=lambda x: x.shape)
    def interrupt_soon(xp, x):
        calls.append(1)
        if len(calls) > 50 and x.item() == 7:
            raise KeyboardInterrupt
        return np.asarray(x)

    w = fl.parameter("w", value=7.0)
    last = fl.while_loop(lambda s: interrupt_soon(s) > 0, lambda s: s * 1, w, 10**12)
    update = fl.optimizer.SGD(0.1).minimize(last)
    before = snapshot(program)
    with pytest.raises(KeyboardInterrupt):
        run(update)
    assert snapshot(program) == before


def test_nesting_depth(program):
    w = fl.parameter("w", value=2.0)

    def nested(depth, h):
        if not depth:
            return h * w
        return fl.recurrent(lambda _, h: (None, nested(depth - 1, h)), np.ones(1), h)[1]

    assert run(fl.gradients(nested(MAX_BLOCK_DEPTH, w), [w])) == [4]
    with refused(f"at most {MAX_BLOCK_DEPTH} deep", leaving=program):
        nested(MAX_BLOCK_DEPTH + 1, w)
