"""Lesson 7: in-place activations and memory."""

from typing import Any

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.checks.support import (
    Ops,
    random_ops,
)
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import expect_close, expect_rule
from fluidnb.program import Array

lesson = Lesson("07-in-place", "7. In-place activations and memory")


def _expect_peak(answer: Answer, random: Random, ops: Ops) -> None:
    sizes = {name: int(random.integers(100, 10_000)) for name in ("x", *dict(ops))}
    made = {name: place for place, name in enumerate(sizes, -1)}
    last_use = made | {name: place for place, (_, inputs) in enumerate(ops) for name in inputs}

    def peak(freed_early: int) -> int:
        return max(
            sum(sizes[v] for v in sizes if made[v] == t or made[v] < t <= last_use[v] - freed_early)
            for t in range(len(ops))
        )

    mistakes = {
        "Nothing is ever freed. An array can go after its last use.": sum(sizes.values()),
        "An op needs its inputs and its output at once. Free only after it has run.": peak(1),
    }
    expect_close(answer.call(ops, sizes), peak(0), "The peak", mistakes)


@lesson.criterion("peak_memory", 1, "Right for a chain")
def _(answer: Answer, random: Random) -> None:
    for _ in range(3):
        _expect_peak(answer, random, random_ops(random, ["x"], 7, chain=True))


@lesson.criterion("peak_memory", 2, "Right when values are read again much later")
def _(answer: Answer, random: Random) -> None:
    for _ in range(3):
        ops = random_ops(random, ["x"], 6, chain=True)
        upstream = ops[-1][0]
        for output, _ in ops[::-1]:  # a backward pass that reads every output
            ops.append((f"{output}@GRAD", [*dict.fromkeys([upstream, output])]))
            upstream = ops[-1][0]
        _expect_peak(answer, random, ops)


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _elu(xp: Any, x: Any) -> Any:
    return xp.where(x > 0, x, xp.expm1(x))


def _both_signs(random: Random) -> Array:
    return np.concatenate([random.uniform(-3, -0.1, 8), random.uniform(0.1, 3, 8)])


@lesson.criterion("lean_sigmoid_rule", 1, "The gradient is right")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _sigmoid, _both_signs(random))


@lesson.criterion("lean_sigmoid_rule", 1, "It is still right once `x` is overwritten")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _sigmoid, _both_signs(random), overwritten=[0])


@lesson.criterion("lean_elu_rule", 1, "The gradient is right")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _elu, _both_signs(random))


@lesson.criterion("lean_elu_rule", 2, "It is still right once `x` is overwritten")
def _(answer: Answer, random: Random) -> None:
    expect_rule(answer, _elu, _both_signs(random), overwritten=[0])
