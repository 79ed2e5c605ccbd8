"""Kernels and rules that misbehave, bad calls, and the promise to change nothing."""

import contextlib
import functools
import gc
import itertools
import sys

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.debugger.check import progress
from tests.debugger.support import kinds, model, normal, rnn

CALLS = [fl.check_gradients, fl.diagnose, fl.trace]


def loss_with(kernel, rule, **options):
    culprit = fl.op(kernel, name="culprit", **options)
    if rule:
        culprit.gradient(rule)
    return model(lambda w: fl.sum(culprit(w)), w=normal(6, 5))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "rule",
    [
        None,
        lambda dy, y, x: 1 / 0,
        lambda dy, y, x: (dy, dy),
        lambda dy, y, x: dy.T,
        lambda dy, y, x: dy > 0,
    ],
)
def test_a_broken_rule_is_an_error_that_names_it(call, rule):
    with pytest.raises(fl.Error, match="culprit"):
        call(loss_with(lambda xp, x: xp.sin(x), rule))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "kernel", [lambda xp, x: 1 / 0, lambda xp, x: (x, x), lambda xp, x: x.T, lambda xp, x: x * 1j]
)
def test_a_broken_kernel_is_an_error_that_names_it(call, kernel):
    with pytest.raises(fl.Error, match="culprit"):
        call(loss_with(kernel, lambda dy, y, x: dy, shape=lambda x: x.shape))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda xp, x: xp.sin(x.astype("float32")),
        lambda xp, x: np.sin(np.asarray(x, np.float32)).astype(x.dtype) * 1.0000001,
        lambda xp, x: xp.sin(x).astype("float32").astype(x.dtype),
        lambda xp, x: xp.sin(x.astype("float16")),
    ],
)
def test_a_kernel_in_lower_precision_gets_its_own_finding(kernel):
    report = fl.check_gradients(loss_with(kernel, lambda dy, y, x: dy * fl.cos(x)))
    assert not kinds(report), report
    assert any(f.mistake == "low_precision" and "culprit" in f.message for f in report.findings)
    assert not fl.check_gradients(loss_with(kernel, lambda dy, y, x: -dy * fl.cos(x))).ok


def test_a_rule_in_lower_precision():
    rule = lambda dy, y, x: (dy * fl.cos(x.astype("float32"))).astype(x.dtype)  # noqa: E731
    (finding,) = fl.check_gradients(loss_with(lambda xp, x: xp.sin(x), rule)).findings
    assert finding.mistake == "low_precision" and "rule of `culprit`" in finding.message


def test_what_is_not_deterministic_is_not_verified():
    def shaky(xp, x):
        return x + 1e-3 * np.random.rand(*x.shape)

    jitter = fl.op(shaky)
    for kernel, rule in [
        (shaky, lambda dy, y, x: dy),
        (lambda xp, x: x * 1, lambda dy, y, x: jitter(dy)),
    ]:
        report = fl.check_gradients(loss_with(kernel, rule))
        assert not report.ok and "`culprit` is not deterministic" in report.findings[0].message


def test_a_kernel_that_refuses_moved_inputs_is_unresolved():
    def kernel(xp, x):
        assert np.array_equal(x, normal(6, 5))
        return x

    report = fl.check_gradients(loss_with(kernel, lambda dy, y, x: dy, shape=lambda x: x.shape))
    assert not report.ok and not kinds(report)


@pytest.mark.parametrize("call", CALLS)
def test_bad_calls(call):
    loss, feed = rnn(lambda x, h, w: x * w + h, normal(3, 2), w=1)
    for arguments, words in [
        ((loss, {}), "`x`"),
        ((loss, {"xx": feed["x"]}), "Did you mean `x`"),
        ((loss.program.var("x"), feed), "one float element"),
        ((loss.program, feed), "as a variable"),
    ]:
        with pytest.raises(fl.Error, match=words):
            call(*arguments)


@pytest.mark.parametrize("call", CALLS)
def test_nothing_changes(call):
    def train(debug):
        with fl.Program() as program:
            x = fl.layers.batch_norm(fl.dropout(fl.layers.fc(fl.data("x", ("batch", 3)), 4), 0.5))
            loss = fl.mean(fl.sin(x))
        update, feed, losses = fl.optimizer.Adam().minimize(loss), {"x": normal(5, 3)}, []
        for _ in range(3):
            debug(loss, feed)
            losses += fl.Executor().run(program, feed, [update])
        stored = [v.value.tolist() for v in program.variables.values() if v.stored is not None]
        return losses, stored, str(program), program.runs

    assert train(call) == train(lambda loss, feed: None)


def interrupted(call, after):
    """Press Ctrl-C as the function call of this number begins. Gives the number of calls."""
    calls = itertools.count(1)

    def press(frame, event, argument):
        if "debugger" in frame.f_code.co_filename and next(calls) == after:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        before = sys.gettrace()
        sys.settrace(press)
        try:
            call()
        finally:
            sys.settrace(before)
    return next(calls) - 1


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_at_any_point_changes_nothing(call):
    def fresh():
        return rnn(lambda x, h, w: fl.dropout(fl.tanh(x + w * h), 0.3), normal(3, 2), w=0.5)

    def state(loss, feed):
        program = loss.program
        return str(program), program.runs, program.var("w").value, str(call(loss, feed))

    expected, case = state(*fresh()), fresh()
    total = interrupted(functools.partial(call, *case), 0)
    for after in np.linspace(1, total, 25, dtype=int):
        case = fresh()
        assert interrupted(functools.partial(call, *case), after) >= after
        assert state(*case) == expected


@pytest.mark.parametrize("call", CALLS)
def test_running_again_holds_no_more_memory(call):
    loss, feed = rnn(lambda x, h, w: fl.tanh(x + w * h), normal(30, 2), w=0.5)

    def objects_after(lengths):
        for length in lengths:
            call(loss, {"x": feed["x"][:length]})
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after([1, 2, 3, 4])
    assert objects_after(range(5, 30)) - settled < 20


def test_a_long_check_shows_progress(monkeypatch, capsys):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(progress, "PATIENCE", -1)
    assert fl.check_gradients(model(lambda w: fl.sum(fl.sin(w)), w=normal(3))).ok
    assert "Checking ops" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_a_kernel_partly_in_lower_precision(seed):
    partly = fl.op(lambda xp, x: x * xp.sin(x.astype("float32")))
    partly.gradient(lambda dy, y, x: dy * (fl.sin(x) + x * fl.cos(x)))
    report = fl.check_op(partly, normal(3, 4, seed=seed))
    assert not kinds(report) and "low_precision" in [f.mistake for f in report.findings], report


def test_bad_arguments():
    trace = fl.trace(model(lambda w: w * w, w=1))
    calls = [
        lambda: fl.check_op("tanh", [1.0]),
        lambda: fl.check_op(fl.tanh, [1, 2]),
        lambda: trace.breakpoint(when=3),
    ]
    for call in calls:
        with pytest.raises(fl.Error):
            call()
