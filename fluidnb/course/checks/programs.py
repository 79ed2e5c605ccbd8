"""Lesson 1: programs, blocks and the executor."""

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.checks.support import (
    Ops,
    as_names,
    random_ops,
    upstream_of,
)
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import expect, expect_close

lesson = Lesson("01-programs", "1. Programs, blocks and the executor")


def _expect_layer(answer: Answer, random: Random, rows: int) -> None:
    x, w, b = random.normal(size=(rows, 4)), random.normal(size=(4, 3)), random.normal(size=3)
    mistakes = {
        "The bias `b` is declared, but never added.": np.tanh(x @ w),
        "The bias belongs inside the tanh.": np.tanh(x @ w) + b,
        "The tanh is missing.": x @ w + b,
    }
    got = answer.run(feed={"x": x}, parameters={"w": w, "b": b})
    expect_close(got, np.tanh(x @ w + b), "The layer's output", mistakes, tolerance=1e-4)


@lesson.criterion("declare_layer", 1, "Computes the layer for a batch of 5")
def _(answer: Answer, random: Random) -> None:
    _expect_layer(answer, random, 5)


@lesson.criterion("declare_layer", 1, "Takes a batch of any size")
def _(answer: Answer, random: Random) -> None:
    for rows in (1, int(random.integers(6, 20))):
        _expect_layer(answer, random, rows)


def _expect_error(answer: Answer, random: Random, shape: tuple[int, ...]) -> None:
    prediction, target = random.normal(size=(2, *shape))
    gap = prediction - target
    mistakes = {
        "That is the sum. A mean also divides by the number of elements.": np.sum(gap**2),
        "Square each difference first, and take the mean afterwards.": np.mean(gap) ** 2,
        "Average over all elements, and not just over the rows.": np.sum(gap**2) / shape[0],
        "The differences are not squared.": np.mean(np.abs(gap)),
    }
    expect_close(answer.run(prediction, target), np.mean(gap**2), "The error", mistakes)


@lesson.criterion("mean_squared_error", 1, "Right for vectors")
def _(answer: Answer, random: Random) -> None:
    _expect_error(answer, random, (int(random.integers(4, 9)),))


@lesson.criterion("mean_squared_error", 1, "Right for matrices")
def _(answer: Answer, random: Random) -> None:
    _expect_error(answer, random, (int(random.integers(4, 9)), 3))


def _expect_needed(answer: Answer, ops: Ops, fetch: str) -> None:
    needed = upstream_of(ops, [fetch])
    wanted = [output for output, _ in ops if output in needed]
    got = as_names(answer.call(ops, fetch))
    expect(set(got) <= dict(ops).keys(), "List only the outputs of ops. Fed data takes no work.")
    expect(set(got) <= needed, "The list has an op that the fetch does not depend on.")
    expect(fetch in got, "The op that makes the fetch must run too.")
    expect(set(got) >= set(wanted), "An op is missing. The inputs of a needed op are needed too.")
    expect(len(got) == len(wanted), "An op is listed twice, but it need run only once.")
    expect(got == wanted, "The ops are the right ones, but not in the program's order.")


@lesson.criterion("ops_needed", 1, "Stops at the fetch in a chain")
def _(answer: Answer, random: Random) -> None:
    ops = random_ops(random, ["x"], 8, chain=True)
    _expect_needed(answer, ops, ops[random.integers(3, 6)][0])


@lesson.criterion("ops_needed", 2, "Leaves out side branches")
def _(answer: Answer, random: Random) -> None:
    for _ in range(8):
        ops = random_ops(random, ["x", "w"], 14)
        _expect_needed(answer, ops, ops[-2][0])


@lesson.criterion("limit_length", 2, "Shrinks a long vector, and leaves a short one alone")
def _(answer: Answer, random: Random) -> None:
    v = random.normal(size=5)
    length = float(np.sqrt(v @ v))
    limit = length * random.uniform(0.2, 0.6)
    mistakes = {
        "Clipping each element changes the direction. Scale them all.": np.clip(v, -limit, limit),
        "The result has length 1. It should have length `limit`.": v / length,
        "You divide by the squared length. Take its square root.": v * limit / length**2,
    }
    expect_close(answer.run(v, limit), v * limit / length, "The shrunk vector", mistakes)
    limit = length * random.uniform(1.2, 2)
    mistakes = {"A vector that is short enough must stay as it is.": v * limit / length}
    expect_close(answer.run(v, limit), v, "The short vector", mistakes)


@lesson.criterion("limit_length", 1, "Shrinks, yet never divides the zero vector by its length")
def _(answer: Answer, random: Random) -> None:
    v = random.uniform(1, 2, 4)
    expect_close(answer.run(v, 0.5), v * 0.5 / np.sqrt(v @ v), "The shrunk vector")
    expect_close(answer.run(0 * v, 0.5), 0 * v, "For the zero vector, the result")
