"""Lesson 6: gradients of gradients."""

from typing import Any

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.checks.support import (
    slopes,
    softmax,
)
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import expect_close
from fluidnb.course.wire import Code
from fluidnb.program import Array

lesson = Lesson("06-higher-order", "6. Gradients of gradients")


@lesson.criterion("second_derivative", 1, "Right at one point")
def _(answer: Answer, random: Random) -> None:
    x, k = np.array(random.uniform(0.3, 1)), random.uniform(1.5, 2)
    mistakes = {"That is the first derivative. Differentiate it again.": k * np.cos(k * x)}
    got = answer.run(Code(f"lambda x: fl.sin({k} * x)"), x)
    expect_close(got, -(k**2) * np.sin(k * x), "The second derivative", mistakes)


@lesson.criterion("second_derivative", 1, "Right at each element of a vector")
def _(answer: Answer, random: Random) -> None:
    x = random.normal(size=6)
    mistakes = {
        "That is the first derivative. Differentiate it again.": 4 * x**3,
        "A mean scales each slope by 1/n. Which reduction does not?": 12 * x**2 / x.size**2,
    }
    expect_close(
        answer.run(Code("lambda x: x**4"), x), 12 * x**2, "The second derivative", mistakes
    )


def _expect_product(answer: Answer, source: str, x: Array, v: Array, hessian: Array) -> None:
    mistakes = {
        "That is the product with all ones, scaled by `v`. Multiply by `v` before the second "
        "backward pass.": hessian.sum(axis=1) * v,
        "`v` is not used: that is the product with all ones.": hessian.sum(axis=1),
    }
    expect_close(answer.run(Code(source), x, v), hessian @ v, "The product", mistakes)


@lesson.criterion("hessian_vector", 1, "Right when the Hessian is diagonal")
def _(answer: Answer, random: Random) -> None:
    x, v = random.normal(size=(2, 4))
    _expect_product(answer, "lambda x: fl.sum(fl.sin(x))", x, v, np.diag(-np.sin(x)))


@lesson.criterion("hessian_vector", 2, "Right when the elements interact")
def _(answer: Answer, random: Random) -> None:
    x, v = random.normal(size=(2, 4))
    p = softmax(x)
    _expect_product(answer, "fl.logsumexp", x, v, np.diag(p) - np.outer(p, p))


def _input_slopes(x: Array, w: Array) -> Any:
    return (1 - np.tanh(x @ w) ** 2) @ w.T


def _penalty(x: Array, w: Array) -> Any:
    return np.sum(_input_slopes(x, w) ** 2) / len(x)


@lesson.criterion("input_penalty", 1, "The penalty is right")
def _(answer: Answer, random: Random) -> None:
    x, w = random.normal(size=(5, 3)), random.normal(size=(3, 2))
    for_w = x.T @ (1 - np.tanh(x @ w) ** 2)
    mistakes = {
        "That penalises the gradient for `w`. Take the one for the input.": np.sum(for_w**2) / 5,
        "Sum within each row, and then average over the rows.": _penalty(x, w) / 3,
        "Average over the rows, so that the batch size does not matter.": _penalty(x, w) * 5,
    }
    expect_close(answer.run(x, w), _penalty(x, w), "The penalty", mistakes)


@lesson.criterion("input_penalty", 2, "Its own gradient for `w` is right, so it can be trained")
def _(answer: Answer, random: Random) -> None:
    x, w = random.normal(size=(4, 3)), random.normal(size=(3, 2))
    mistakes = {"No gradient reaches `w` through the penalty. Do not stop it.": 0 * w}
    wanted = slopes(lambda w: _penalty(x, w), w)
    expect_close(answer.gradients(x, w)[1], wanted, "Its gradient for `w`", mistakes)
