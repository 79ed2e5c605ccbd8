"""Lesson 10: the bug hunt. Where a mend fails, the debugger's own finding is the hint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fluidnb.course.answer import Answer, Wrong
from fluidnb.course.checks.support import (
    slopes,
    softmax,
)
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import as_numbers, expect, expect_close, expect_rule
from fluidnb.program import Array

lesson = Lesson("10-bug-hunt", "10. The bug hunt")


@contextmanager
def _diagnosed(answer: Answer, *arguments: Array) -> Iterator[None]:
    try:
        yield
    except Wrong as wrong:
        if wrong.status == "wrong" and (finding := answer.diagnosis(*arguments)):
            raise Wrong(f"{wrong.hint} The debugger says: {finding}") from None
        raise


@lesson.criterion("mended_regression", 2, "Compares each prediction with its own target")
def _(answer: Answer, random: Random) -> None:
    x, w, target = (random.normal(size=shape) for shape in ((6, 3), (3, 1), (6,)))
    gap = (x @ w)[:, 0] - target
    with _diagnosed(answer, x, w, target):
        expect_close(answer.run(x, w, target), np.mean(gap**2), "The loss")
        wanted = 2 * x.T @ gap[:, None] / len(x)
        expect_close(answer.gradients(x, w, target)[1], wanted, "The gradient for `w`")


def _expect_classifier(answer: Answer, random: Random, scale: float) -> None:
    x, w = random.normal(size=(8, 3)), random.normal(size=(3, 4)) * scale
    logits = x @ w
    label = logits.argmin(axis=1)  # confidently wrong, so that the loss is large
    wanted = np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(8), label])
    with _diagnosed(answer, x, w, label):
        expect_close(answer.run(x, w, label), wanted, "The loss")
        slope = x.T @ (softmax(logits) - np.eye(4)[label]) / 8
        expect_close(answer.gradients(x, w, label)[1], slope, "The gradient for `w`")


@lesson.criterion("mended_classifier", 1, "The loss is the cross entropy of the logits")
def _(answer: Answer, random: Random) -> None:
    _expect_classifier(answer, random, 0.7)


@lesson.criterion("mended_classifier", 1, "It holds for huge logits too")
def _(answer: Answer, random: Random) -> None:
    _expect_classifier(answer, random, 2000)


def _spread(points: Array) -> Any:
    return np.linalg.norm(points[:, None] - points, axis=-1).mean()


@lesson.criterion("mended_spread", 1, "The value is unchanged, and the gradient is finite")
def _(answer: Answer, random: Random) -> None:
    points = random.normal(size=(4, 2))
    with _diagnosed(answer, points):
        expect_close(answer.run(points), _spread(points), "The spread", tolerance=1e-3)
        gradient = as_numbers(answer.gradients(points)[0], "The gradient")
        expect(np.isfinite(gradient).all(), "The gradient still holds NaN or Inf.")


@lesson.criterion("mended_spread", 2, "The gradient is right, even if two points coincide")
def _(answer: Answer, random: Random) -> None:
    points = (random.normal(size=(4, 2)) * 0.3 + [[0, 0], [3, 0], [0, 3], [3, 3]])[[0, 1, 2, 3, 3]]
    with _diagnosed(answer, points):
        got = answer.gradients(points)[0]
        expect_close(got, slopes(_spread, points), "The gradient", tolerance=1e-3)


def _memory(x: Array, u: Array) -> Any:
    h = np.zeros(x.shape[1:])
    for x_t in x:
        h = np.tanh(x_t + h @ u)
    return np.mean(h**2)


@lesson.criterion("mended_memory", 2, "The value is unchanged, and every step gets its gradient")
def _(answer: Answer, random: Random) -> None:
    x, u = random.normal(size=(4, 2, 3)) * 0.5, random.normal(size=(3, 3)) * 0.5
    expect_close(answer.run(x, u), _memory(x, u), "The loss")
    dx, du = answer.gradients(x, u)
    expect(np.any(dx[0]), "No gradient reaches the first step: the path through time is still cut.")
    expect_close(dx, slopes(lambda x: _memory(x, u), x), "The gradient for `x`")
    expect_close(du, slopes(lambda u: _memory(x, u), u), "The gradient for `u`")


def _soft_cap(xp: Any, x: Any) -> Any:
    return xp.where(x > 2, 2 + xp.tanh(x - 2), x)


@lesson.criterion("mended_cap_rule", 3, "Right on both sides of the threshold")
def _(answer: Answer, random: Random) -> None:
    sample = np.concatenate([random.uniform(-3, 1.9, 10), [1.95, 2.1], random.uniform(2.2, 4, 10)])
    expect_rule(answer, _soft_cap, sample)
