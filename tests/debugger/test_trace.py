import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fluidnb as fl
from tests.core.random_programs import random_program
from tests.debugger.support import model, normal, rnn


def tanh_rnn(data, **options):
    return rnn(lambda x, h, w: fl.tanh(w * h + x), data, w=0.5, **options)


def test_values_and_gradients_through_time():
    loss, feed = tanh_rnn(np.full((30, 1), 0.5))
    trace = fl.trace(loss, feed)
    assert trace.value("h").shape == (30, 1) and trace.value("h").dtype == np.float32
    assert_allclose(trace.value("h", step=0), np.tanh([0.5]), 1e-6)
    assert_allclose(trace.grad("w"), 0.491968888, 1e-5)
    expected = [1.527179731e-17, 1.073758669e-9, 0.5268018464]
    assert_allclose(trace.grad("x")[[0, 14, 29], 0], expected, 1e-4)
    assert_allclose(trace.grad_norms("h"), np.abs(trace.grad("h")[:, 0]), 1e-6)
    assert trace.grad("h", step=-1) == 1 and "h " in str(trace)


def test_a_shared_weight_by_use_and_by_step():
    loss, feed = rnn(lambda x, h, w: fl.tanh(w * h) + x / w, normal(4, 2), w=0.5)
    trace = fl.trace(loss * loss.program.var("w"), feed)
    uses = trace.grad_by_use("w")
    assert [op.type for op, _ in uses] == ["multiply", "divide", "multiply"]
    assert_allclose(sum(share for _, share in uses), trace.grad("w"), 1e-5)
    assert_allclose(uses[2].gradient, trace.value(loss), 1e-6)
    steps = trace.grad_by_step("w")
    assert_allclose(steps.sum(), uses[0].gradient + uses[1].gradient, 1e-5)
    assert_allclose(steps[0], -(trace.grad("h")[0] * feed["x"][0]).sum() / 0.25, 1e-5)
    assert_allclose(trace.grad_by_step("w", norms=True), np.abs(steps), 1e-6)


def test_padding_holds_zeros():
    data = normal(5, 2, 1)
    data[2:, 0] = data[4:, 1] = np.nan
    trace = fl.trace(*tanh_rnn(data, lengths=np.array([2, 4])))
    real = ~np.isnan(data[..., 0])
    assert_array_equal(trace.mask("h"), real)
    for array in (trace.value("h"), trace.grad("h"), trace.grad("x")):
        assert_array_equal(array[..., 0] != 0, real)
    assert trace.breakpoint(when=np.isnan) is None


def test_nested_loops_and_branches():
    def step(x, h, w):
        def body(state):
            i, y = state
            y = fl.cond(i == 1, lambda: (y * 3).named("tripled"), lambda: y * w)
            return i + 1, y.named("inner")

        return fl.while_loop(lambda state: state[0] < x[0], body, (0, h))[1]

    trace = fl.trace(*rnn(step, np.array([[1], [3], [0]]), state=1.0, w=2))
    assert_array_equal(trace.value("inner")[..., 0], [[2, 0, 0], [4, 12, 24], [0, 0, 0]])
    assert_array_equal(trace.grad("inner")[..., 0], [[12, 0, 0], [6, 2, 1], [0, 0, 0]])
    assert_array_equal(np.argwhere(trace.ran("tripled")), [[1, 1]])
    assert_array_equal(trace.grad("tripled") != 0, trace.value("tripled") != 0)
    assert trace.value("tripled", step=(1, 1)) == 12 and trace.grad("tripled", step=(1, 1)) == 2


def test_variables_off_the_path():
    with fl.Program():
        x, w, spare = fl.data("x", (2,)), fl.parameter("w", value=2.0), fl.data("spare", ())
        cleaned = fl.op(lambda xp, x: xp.abs(x))(x)  # it has no rule, and `w` needs none
        loss, aside, stopped = fl.sum(cleaned * w), x * 10, fl.stop_gradient(w)
    trace = fl.trace(loss + stopped, {"x": [1, -2]})
    assert_array_equal(trace.value(aside), [10, -20])
    assert trace.grad(aside) is None and trace.grad(x) is None and trace.grad(w) == 3
    with pytest.raises(fl.Error, match="spare"):
        trace.value(spare)
    with pytest.raises(fl.Error, match="Did you mean `spare`"):
        trace.value("spore")
    with pytest.raises(fl.Error, match="no step 3"):
        trace.value(w, step=3)


@pytest.mark.parametrize("limit", [0, 2**30])
def test_a_trace_is_a_snapshot_of_the_next_training_run(limit):
    loss, feed = rnn(lambda x, h, w: fl.dropout(x * w + h, 0.5), normal(6, 8), w=0.5)
    ((w, gradient),) = fl.append_backward(loss)
    trace = fl.trace(loss, feed, memory_limit=limit)
    expected = fl.Executor().run(loss.program, feed, [loss, gradient])
    feed["x"][:], w.value = 0, 7
    trace.value("h")[:] = 0
    assert_allclose([trace.value("h")[-1].sum(), trace.grad(w)], expected, 1e-5)


def test_memory_stays_within_the_limit():
    loss, feed = tanh_rnn(np.float32(normal(100, 10_000)))
    full = fl.trace(loss, feed)
    tracemalloc.start()
    lean = fl.trace(loss, feed, memory_limit=2e6)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2e6 + feed["x"].nbytes + 1e6  # the whole trace takes over 30 MB
    assert_array_equal(lean.grad("h", step=97), full.grad("h", step=97))
    assert_array_equal(lean.value("h"), full.value("h"))
    assert_allclose(lean.grad_norms("h"), full.grad_norms("h"))


def test_breakpoints_come_in_order_of_execution():
    data = np.ones((6, 1))
    data[4] = -1
    trace = fl.trace(*rnn(lambda x, h, w: w * h + fl.log(x), data, w=0.5))
    stop = trace.breakpoint(when=np.isnan)
    assert (stop.op.type, stop.step, stop.backward) == ("log", 4, False)
    hits = [(stop.step, stop.backward) for stop in trace.stops("log")]
    assert hits == [(t, False) for t in range(6)] + [(t, True) for t in range(5, -1, -1)]
    assert [s.op.type for s in trace.stops(step=2, backward=False)] == ["multiply", "log", "add"]
    assert trace.breakpoint("h", when=lambda g: g < 0.3, backward=True).step == 3


def test_profile_covers_every_op():
    trace = fl.trace(model(lambda w: fl.sum(fl.tanh(w)), w=normal(10)))
    sizes = {op.type: size for op, (_, size) in trace.profile().items()}
    assert sizes["tanh"] == sizes["tanh_grad"] == 80 and len(sizes) == 5


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_agree_with_the_executor(seed):
    case = random_program(seed)
    trace = fl.trace(case.loss, case.feed)
    pairs = [(w, g) for w, g in fl.append_backward(case.loss) if g is not None]
    fetched = fl.Executor().run(case.program, case.feed, [*case.values, *(g for _, g in pairs)])
    traced = [*map(trace.value, case.values), *(trace.grad(w) for w, _ in pairs)]
    for ours, theirs in zip(traced, fetched, strict=True):
        assert_allclose(ours, theirs, 1e-10, 1e-13)
    assert "Trace of" in str(trace) and not fl.diagnose(case.loss, case.feed).verdict.startswith(
        "FAIL"
    )


def test_uses_add_up_for_a_weight_that_is_also_an_initial_state():
    def build(w):
        outputs, last = fl.recurrent(lambda x, h: (w, fl.tanh(h * w + x)), normal(3, 2), w)
        return fl.sum(outputs) + fl.sum(last)

    trace = fl.trace(model(build, w=normal(2)))
    uses = trace.grad_by_use("w")
    assert [op.type for op, _ in uses] == ["multiply", "recurrent"]
    assert_allclose(sum(share for _, share in uses), trace.grad("w"))


def test_norms_leave_out_padding_past_the_memory_limit_too():
    loss, feed = tanh_rnn(normal(5, 2, 9), lengths=np.array([2, 4]))
    lean, full = (fl.trace(loss, feed, memory_limit=limit) for limit in (0, 2**30))
    assert_allclose(lean.norms("h"), full.norms("h"))
