"""Ctrl-C, at points all through a call, leaves the program as it was or the call complete."""

import gc
import itertools
import sys

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.program import hooks
from tests.core.support import snapshot

FEED = {"x": np.linspace(-1, 1, 24).reshape(3, 4, 2), "lengths": [3, 1, 2, 0]}


def interrupted(call, at):
    """Python looks for signals as a function starts and as a built-in returns. Count those."""
    count = itertools.count()

    def strike(frame, event, argument):
        if event in ("call", "c_return") and next(count) == at:
            raise KeyboardInterrupt

    sys.setprofile(strike)
    try:
        return call(), count
    except KeyboardInterrupt as interruption:
        return interruption, count
    finally:
        sys.setprofile(None)


def forward(x, lengths):
    def step(x_t, h):
        h = fl.layers.gru_cell(fl.dropout(x_t), h, name="cell")
        return None, fl.cond(h.sum() > 0, lambda: h, lambda: -h)

    return fl.recurrent(step, x, fl.zeros_like(x[0]), lengths)[1]


def model():
    with fl.Program():
        return fl.mean(forward(fl.data("x", (3, "batch", 2)), fl.data("lengths", "batch", "int64")))


def moments(call, count):
    """Fresh models, each with what an interruption of the call at another point gave."""
    loss = model()
    total = next(interrupted(lambda: call(loss), -1)[1])
    for at in np.random.default_rng(0).integers(2, total - 2, count):
        loss = model()
        before = snapshot(loss.program)
        yield loss, before, interrupted(lambda loss=loss: call(loss), at)[0]


CALLS = {
    "a layer": lambda loss: fl.layers.lstm(loss.program.var("x"), 2, lengths=[1, 1, 1, 1]),
    "gradients": lambda loss: fl.gradients(loss, ["x"]),
    "minimize": lambda loss: fl.optimizer.Adam(clip_norm=1).minimize(loss),
}


# A generator that is struck as it closes can only report it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_adds_nothing(name):
    CALLS[name](whole := model())
    for loss, before, result in moments(CALLS[name], 25):
        if isinstance(result, KeyboardInterrupt):
            assert snapshot(loss.program) == before
            assert gc.isenabled() and not hooks.open_programs.get()
            CALLS[name](loss)
        assert snapshot(loss.program) == snapshot(whole.program)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupted_training_goes_on_as_if_unbroken():
    def train(loss, epochs=12):
        return fl.train(loss, FEED, fl.optimizer.Adam(0.1), epochs=epochs, progress=False)

    unbroken = train(whole := model())
    for loss, _, history in moments(train, 15):
        taken = [] if isinstance(history, KeyboardInterrupt) else history
        assert taken + train(loss, 12 - len(taken)) == unbroken
        assert snapshot(loss.program)[2] == snapshot(whole.program)[2]
