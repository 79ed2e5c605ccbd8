"""Lesson 4: writing gradient rules."""

from typing import Any

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import expect_rule

lesson = Lesson("04-gradient-rules", "4. Writing gradient rules")


def _softsign(xp: Any, x: Any) -> Any:
    return x / (1 + xp.abs(x))


def _matmul(xp: Any, a: Any, b: Any) -> Any:
    return a @ b


def _softmax(xp: Any, x: Any) -> Any:
    powers = xp.exp(x)
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def _gather(xp: Any, table: Any, ids: Any) -> Any:
    return table[ids]


@lesson.criterion("softsign_rule", 1, "Right for positive inputs")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _softsign, random.uniform(0.2, 3, 12))


@lesson.criterion("softsign_rule", 1, "Right for inputs of either sign")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _softsign, random.uniform(0.1, 0.9, 16) * np.resize([1, -1], 16))


@lesson.criterion("matmul_rule", 1, "The gradient for `a` is right, for square matrices")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _matmul, *random.normal(size=(2, 2, 2)), only=0)


@lesson.criterion("matmul_rule", 1, "The gradient for `b` is right, for square matrices")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _matmul, *random.normal(size=(2, 2, 2)), only=1)


@lesson.criterion("matmul_rule", 1, "Both are right for other shapes")
def _(answer: Answer, random: Random) -> None:
    m, k, n = random.permutation([2, 3, 4])
    expect_rule(answer, _matmul, random.normal(size=(m, k)), random.normal(size=(k, n)))


@lesson.criterion("softmax_rule", 2, "Right for one vector")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _softmax, random.normal(size=5))


@lesson.criterion("softmax_rule", 1, "Right for each row of a batch")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _softmax, random.normal(size=(3, 4)))


@lesson.criterion("gather_rule", 1, "Right when no row is picked twice")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _gather, random.normal(size=(6, 2)), random.permutation(6)[:4])


@lesson.criterion("gather_rule", 2, "Right when rows are picked repeatedly")
def _(answer: Answer, random: Random) -> None:
    ids = random.permutation(random.permutation(5)[[0, 0, 0, 1, 1, 2]])
    expect_rule(answer, _gather, random.normal(size=(5, 2)), ids)
