"""Lesson 9: vanishing and exploding gradients."""

from typing import Any

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.checks.support import (
    as_parts,
    sigmoid,
)
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import as_numbers, expect, expect_close
from fluidnb.program import Array

lesson = Lesson("09-vanishing", "9. Vanishing and exploding gradients")


def _expect_rate(answer: Answer, u: Array) -> None:
    values = np.linalg.eigvals(u)
    mistakes = {
        "A negative or complex eigenvalue grows too. Compare absolute values.": values.real.max(),
        "That bounds a single step. Over many steps, the eigenvalues decide.": np.linalg.norm(u, 2),
        "That norm adds up all directions. In the long run, one dominates.": np.linalg.norm(u),
    }
    expect_close(answer.call(u), np.abs(values).max(), "The rate", mistakes, tolerance=0.02)


@lesson.criterion("growth_rate", 1, "Right for symmetric matrices")
def _(answer: Answer, random: Random) -> None:
    for sign in (1, -1):
        turn = np.linalg.qr(random.normal(size=(4, 4)))[0]
        values = sign * random.uniform(0.5, 1.5) * np.array([1, 0.6, -0.5, 0.3])
        _expect_rate(answer, turn * values @ turn.T)


@lesson.criterion("growth_rate", 1, "Right for any matrix")
def _(answer: Answer, random: Random) -> None:
    for _ in range(2):
        turn = np.linalg.qr(random.normal(size=(3, 3)))[0]
        skewed = np.array([[0.3, -1, 2], [1, 0.3, 1], [0, 0, 0.5]]) * random.uniform(0.5, 1.5)
        _expect_rate(answer, turn @ skewed @ turn.T)


def _expect_clipped(answer: Answer, gradients: list[Array], share: float) -> None:
    def flat(arrays: Any) -> Array:
        return np.concatenate([as_numbers(a, "Each gradient").ravel() for a in arrays])

    limit = share * float(np.linalg.norm(flat(gradients)))
    got = as_parts(answer.call(gradients, limit), [f"gradient {i}" for i in range(len(gradients))])
    shapes = [np.shape(a) == b.shape for a, b in zip(got, gradients, strict=True)]
    expect(all(shapes), "Each gradient must keep its shape.")
    alone = [g * min(1, limit / np.linalg.norm(g)) for g in gradients]
    mistakes = {
        "Gradients within the limit must stay as they are.": flat(gradients) * share,
        "Each array is clipped alone, which turns the step. Use one factor for all.": flat(alone),
        "Clipping each element turns the step. Scale them all.": flat(gradients).clip(
            -limit, limit
        ),
    }
    expect_close(flat(got), flat(gradients) * min(share, 1), "The clipped gradient", mistakes)


@lesson.criterion("clip_together", 1, "Shrinks a large gradient, and leaves a small one alone")
def _(answer: Answer, random: Random) -> None:
    for share in (random.uniform(0.05, 0.2), random.uniform(1.5, 3)):
        _expect_clipped(answer, [random.normal(size=(3, 4))], share)


@lesson.criterion("clip_together", 1, "Keeps the direction across several arrays")
def _(answer: Answer, random: Random) -> None:
    gradients = [random.normal(size=(3, 4)) * 5, random.normal(size=4), random.normal(size=(2, 2))]
    _expect_clipped(answer, gradients, random.uniform(0.05, 0.2))


@lesson.criterion("lstm_update", 2, "The new cell is right")
def _(answer: Answer, random: Random) -> None:
    c, i, f, g, o = random.normal(size=(5, 2, 3))
    written = sigmoid(i) * np.tanh(g)
    wanted = sigmoid(f) * c + written
    mistakes = {
        "The cell is squashed, which blocks the path that an LSTM keeps open.": np.tanh(wanted),
        "The input and forget gates are swapped.": sigmoid(i) * c + sigmoid(f) * np.tanh(g),
        "A gate is a share between 0 and 1, so it needs a sigmoid.": f * c + i * np.tanh(g),
        "The candidate takes a tanh, so it can be negative.": sigmoid(f) * c
        + sigmoid(i) * sigmoid(g),
        "The forget gate is not used.": c + written,
        "Return `h` first, and then the cell.": sigmoid(o) * np.tanh(wanted),
    }
    got = as_parts(answer.run(c, i, f, g, o), ["h", "c"])[1]
    expect_close(got, wanted, "The new cell", mistakes)


@lesson.criterion("lstm_update", 1, "The new `h` is right")
def _(answer: Answer, random: Random) -> None:
    c, i, f, g, o = random.normal(size=(5, 2, 3))
    cell = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    mistakes = {
        "`h` shows the old cell. It should show the new one.": sigmoid(o) * np.tanh(c),
        "The cell has no bound, so it needs a tanh on its way out.": sigmoid(o) * cell,
        "The output gate is not used.": np.tanh(cell),
    }
    got = as_parts(answer.run(c, i, f, g, o), ["h", "c"])[0]
    expect_close(got, sigmoid(o) * np.tanh(cell), "`h`", mistakes)


@lesson.criterion("forget_bias", 2, "The share that survives is the one asked for")
def _(answer: Answer, random: Random) -> None:
    for steps in random.integers(10, 300, 3):
        share = random.uniform(0.1, 0.8)
        gate = share ** (1 / steps)
        mistakes = {
            "That is the gate's value. The bias is what goes into the sigmoid.": gate,
            "That keeps the share for one step, but there are many.": np.log(share / (1 - share)),
        }
        expect_close(
            answer.call(steps, share), np.log(gate / (1 - gate)), "The bias", mistakes, 1e-3
        )
