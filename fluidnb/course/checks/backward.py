"""Lesson 2: backward generation."""

from typing import Any

import numpy as np

import fluidnb as fl
from fluidnb.course.answer import Answer
from fluidnb.course.checks.support import (
    Ops,
    as_names,
    as_parts,
    downstream_of,
    random_ops,
    upstream_of,
)
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import expect, expect_close
from fluidnb.program import Array

lesson = Lesson("02-backward", "2. Backward generation")

_UNARY = ("tanh", "exp", "sin", "cos", "sigmoid", "sqrt", "square", "relu")


def _generated(forward: list[str]) -> list[str]:
    """What `append_backward` really adds to a chain."""
    with fl.Program() as program:
        value = fl.parameter("w", ())
        for name in forward:
            value = getattr(fl, name)(value)
    fl.append_backward(value)
    return [op.type for op in program.blocks[0].ops if op.role != "forward"]


def _chain(random: Random) -> list[str]:
    return [str(name) for name in random.choice(_UNARY, random.integers(3, 7), replace=False)]


@lesson.criterion("predict_backward", 1, "Names one grad op for each forward op")
def _(answer: Answer, random: Random) -> None:
    forward = _chain(random)
    got = [name for name in as_names(answer.call(forward)) if name != "fill_constant"]
    hint = "Each forward op gets one grad op, named as in the listing above."
    expect(sorted(got) == sorted(_generated(forward)[1:]), hint)


@lesson.criterion("predict_backward", 1, "Lists all that `append_backward` adds, in order")
def _(answer: Answer, random: Random) -> None:
    forward = _chain(random)
    got, wanted = as_names(answer.call(forward)), _generated(forward)
    expect(wanted[0] in got, "The first grad op needs an upstream gradient. Which op makes it?")
    expect(
        got == wanted, "Mind the order: a grad op can run only once its upstream gradient exists."
    )


def _expect_path(answer: Answer, ops: Ops, parameters: list[str], loss: str) -> None:
    got = set(as_names(answer.call(ops, parameters, loss)))
    reaches, reached = upstream_of(ops, [loss]), downstream_of(ops, parameters)
    expect(got <= reaches, "The set has a variable that the loss does not depend on.")
    expect(got <= reached, "The set has a variable that no parameter affects, such as fed data.")
    missing = reaches & reached - got
    expect(missing.isdisjoint(parameters), "A parameter that the loss uses needs a gradient too.")
    expect(not missing, "A variable between a parameter and the loss is missing.")


@lesson.criterion("needs_gradient", 1, "Covers a chain from parameter to loss")
def _(answer: Answer, random: Random) -> None:
    ops = random_ops(random, ["w"], 6, chain=True)
    _expect_path(answer, ops, ["w"], ops[-1][0])


@lesson.criterion("needs_gradient", 2, "Prunes data, metrics and unused parameters")
def _(answer: Answer, random: Random) -> None:
    for _ in range(5):
        ops = random_ops(random, ["x", "label", "w", "b"], 10)
        ops += [("scaled", ["x"]), ("loss", [ops[-2][0], "scaled", "w"]), ("metric", ["loss"])]
        _expect_path(answer, ops, ["w", "b", "unused"], "loss")


def _by_hand(answer: Answer, random: Random) -> tuple[Any, Any, Array, Array]:
    """The two answers, the input, and the gradient for the tanh's argument."""
    x, w, b = random.normal(size=6), *random.uniform(0.3, 0.9, 2)
    dw, db = as_parts(answer.call(x, w, b), ["dw", "db"])
    return dw, db, x, w * x + b


@lesson.criterion("backward_by_hand", 2, "The gradient for `b` is right")
def _(answer: Answer, random: Random) -> None:
    _, db, x, z = _by_hand(answer, random)
    h = np.tanh(z)
    dz = 2 * h / x.size * (1 - h**2)
    mistakes = {
        "`mean_grad` is missing: each element counts for only 1/n of the loss.": dz.sum() * x.size,
        "`square_grad` is missing its factor.": dz.sum() / 2,
        "`tanh_grad` is missing.": 2 * h.mean(),
        "The slope of tanh is 1 - h², with its output and not its input.": np.mean(
            2 * h * (1 - z**2)
        ),
        "`b` is one number that every element uses, so its shares must be summed.": dz,
    }
    expect_close(db, dz.sum(), "`db`", mistakes)


@lesson.criterion("backward_by_hand", 1, "The gradient for `w` is right")
def _(answer: Answer, random: Random) -> None:
    dw, _, x, z = _by_hand(answer, random)
    dz = 2 * np.tanh(z) / x.size / np.cosh(z) ** 2
    mistakes = {"`multiply_grad` is missing: `w` was multiplied by something.": dz.sum()}
    expect_close(dw, dz @ x, "`dw`", mistakes)
