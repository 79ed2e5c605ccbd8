"""Lesson 8: RNNs and backpropagation through time."""

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import expect_close
from fluidnb.program import Array

lesson = Lesson("08-rnn", "8. RNNs and backpropagation through time")


def _sample(random: Random, steps: int) -> list[Array]:
    """x, h0, w and u."""
    return [random.normal(size=shape) * 0.6 for shape in ((steps, 2, 3), (2, 4), (3, 4), (4, 4))]


def _states(x: Array, h: Array, w: Array, u: Array) -> Array:
    return np.array([h := np.tanh(x_t @ w + h @ u) for x_t in x])


def _expect_states(answer: Answer, random: Random, steps: int) -> None:
    x, h0, w, u = _sample(random, steps)
    wanted = _states(x, h0, w, u)
    mistakes = {
        "That is only the last state. Return those of all steps.": wanted[-1],
        "The state is not passed on: every step sees `h0`.": np.tanh(x @ w + h0 @ u),
        "The loop starts from zeros, and not from `h0`.": _states(x, 0 * h0, w, u),
        "Each step outputs the state it was given. Output the new one.": np.array(
            [h0, *wanted[:-1]]
        ),
    }
    expect_close(answer.run(x, h0, w, u), wanted, "The stack of states", mistakes)


@lesson.criterion("rnn_states", 1, "Right for one step")
def _(answer: Answer, random: Random) -> None:
    _expect_states(answer, random, 1)


@lesson.criterion("rnn_states", 1, "Right for many steps")
def _(answer: Answer, random: Random) -> None:
    _expect_states(answer, random, int(random.integers(5, 9)))


def _back(states: Array, upstream: Array, u: Array) -> Array:
    dz, carried = np.zeros_like(states), np.zeros_like(states[0])
    for t in reversed(range(len(states))):
        dz[t] = (upstream[t] + carried) * (1 - states[t] ** 2)
        carried = dz[t] @ u.T
    return dz


def _expect_dz(answer: Answer, random: Random, only_last: bool) -> None:
    x, h0, w, u = _sample(random, int(random.integers(5, 8)))
    states = _states(x, h0, w, u)
    upstream = random.normal(size=states.shape)
    last = np.concatenate([0 * upstream[:-1], upstream[-1:]])
    upstream = last if only_last else upstream
    wanted = _back(states, upstream, u)
    mistakes = {
        "Going back through `h @ u` takes a transpose.": _back(states, upstream, u.T),
        "No gradient is carried from a step to the one before.": upstream * (1 - states**2),
        "The steps are in reverse order. Index 0 is the first step.": wanted[::-1],
        "The tanh's slope is missing.": _back(0 * states, upstream, u),
        "A state has two uses, the loss and the next step. Add both.": _back(states, last, u),
    }
    expect_close(answer.call(states, upstream, u), wanted, "`dz`", mistakes)


@lesson.criterion("through_time", 2, "Right when the loss reads only the last state")
def _(answer: Answer, random: Random) -> None:
    _expect_dz(answer, random, only_last=True)


@lesson.criterion("through_time", 1, "Right when the loss reads every state")
def _(answer: Answer, random: Random) -> None:
    _expect_dz(answer, random, only_last=False)


def _expect_du(answer: Answer, random: Random, start: float) -> None:
    states, dz = random.normal(size=(2, int(random.integers(4, 7)), 2, 3))
    h0 = start * random.normal(size=(2, 3))
    shares = np.concatenate([h0[None], states[:-1]]).transpose(0, 2, 1) @ dz
    mistakes = {
        "Off by one: step t multiplies `u` by the state from before it.": np.einsum(
            "tbi,tbj->ij", states, dz
        ),
        "That is the last step's share alone. Every step uses `u`.": shares[-1],
        "That is the mean over the steps. Uses add up.": shares.mean(axis=0),
        "The first step's share, which comes from `h0`, is missing.": shares[1:].sum(axis=0),
    }
    expect_close(answer.call(h0, states, dz), shares.sum(axis=0), "The gradient for `u`", mistakes)


@lesson.criterion("state_weight_gradient", 1, "Right when the state starts at zero")
def _(answer: Answer, random: Random) -> None:
    _expect_du(answer, random, 0)


@lesson.criterion("state_weight_gradient", 1, "Right for any first state")
def _(answer: Answer, random: Random) -> None:
    _expect_du(answer, random, 1)


def _expect_means(answer: Answer, random: Random, filler: float) -> None:
    lengths = random.permutation([6, *random.integers(1, 6, 3)])
    is_real = np.arange(6)[:, None] < lengths
    x = np.where(is_real, random.normal(size=(6, 4)), filler)
    totals = np.where(is_real, x, 0).sum(axis=0)
    mistakes = {
        "Each row is divided by the padded length. Use its own.": totals / 6,
        "The padding reaches the result. Even 0 times NaN is NaN.": x.sum(axis=0) / lengths,
    }
    expect_close(answer.run(x, lengths), totals / lengths, "The means", mistakes)


@lesson.criterion("padded_mean", 1, "Right when the padding is zeros")
def _(answer: Answer, random: Random) -> None:
    _expect_means(answer, random, 0)


@lesson.criterion("padded_mean", 1, "Right when the padding is NaN")
def _(answer: Answer, random: Random) -> None:
    _expect_means(answer, random, np.nan)
