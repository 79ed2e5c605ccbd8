"""Lesson 3: fan-out, broadcasting and stop_gradient."""

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import expect, expect_close

lesson = Lesson("03-fan-out", "3. Fan-out, broadcasting and stop_gradient")


def _expect_totals(answer: Answer, random: Random, names: list[str]) -> None:
    shares = [(str(name), random.normal(size=3)) for name in random.permutation(names)]
    got = answer.call(shares)
    expect(isinstance(got, dict) and set(got) == set(names), "Return a dict with each name once.")
    for name in sorted(set(names)):
        own = [share for owner, share in shares if owner == name]
        mistakes = {
            "A later use overwrites the earlier ones. Every use counts.": own[-1],
            "Only the first use is kept. Every use counts.": own[0],
            "That is the mean of the shares. More uses make a larger effect.": np.mean(own, 0),
        }
        expect_close(got[name], np.sum(own, 0), f"The gradient for `{name}`", mistakes)


@lesson.criterion("accumulate", 1, "Passes on the gradient of a variable used once")
def _(answer: Answer, random: Random) -> None:
    _expect_totals(answer, random, ["w", "b", "h"])


@lesson.criterion("accumulate", 1, "Combines the shares of a variable used often")
def _(answer: Answer, random: Random) -> None:
    _expect_totals(answer, random, ["w"] * 3 + ["h"] * int(random.integers(2, 6)) + ["b"])


def _expect_unbroadcast(
    answer: Answer, random: Random, full: tuple[int, ...], shape: tuple[int, ...]
) -> None:
    grad = random.normal(size=full)
    sources = np.broadcast_to(np.arange(np.prod(shape, dtype=int)).reshape(shape), full)
    wanted = np.bincount(sources.ravel(), grad.ravel()).reshape(shape)
    mistakes = {
        "That is a mean. Each copy is a use, and uses add up.": wanted * wanted.size / grad.size,
        "An axis of size 1 must stay in the result. Look up `keepdims`.": wanted.squeeze(),
    }
    expect_close(answer.call(grad, shape), wanted, f"From {full} to {shape}, the result", mistakes)


@lesson.criterion("unbroadcast", 1, "Removes the axes that were added in front")
def _(answer: Answer, random: Random) -> None:
    for full, shape in (((5, 3), (3,)), ((4, 4, 4), (4,)), ((2, 3), ()), ((2, 3), (2, 3))):
        _expect_unbroadcast(answer, random, full, shape)


@lesson.criterion("unbroadcast", 1, "Shrinks the axes that were stretched from 1")
def _(answer: Answer, random: Random) -> None:
    for full, shape in (((5, 3), (5, 1)), ((3, 3), (1, 3)), ((2, 3, 4), (1, 3, 1))):
        _expect_unbroadcast(answer, random, full, shape)


@lesson.criterion("unbroadcast", 1, "Does both at once")
def _(answer: Answer, random: Random) -> None:
    for full, shape in (((2, 5, 3), (5, 1)), ((3, 3, 3, 3), (1, 3))):
        _expect_unbroadcast(answer, random, full, shape)


@lesson.criterion("td_loss", 1, "The loss and the gradient for `value` are right")
def _(answer: Answer, random: Random) -> None:
    value, following, reward = random.normal(size=(3, 6))
    gap = value - (reward + 0.9 * following)
    expect_close(answer.run(value, following, reward), np.mean(gap**2), "The loss")
    mistakes = {"The gradient for `value` is stopped too. Stop only the target.": 0 * gap}
    got = answer.gradients(value, following, reward)[0]
    expect_close(got, 2 * gap / gap.size, "The gradient for `value`", mistakes)


@lesson.criterion("td_loss", 1, "No gradient reaches `next_value`")
def _(answer: Answer, random: Random) -> None:
    value, following, reward = random.normal(size=(3, 6))
    own, leaked, _ = answer.gradients(value, following, reward)
    expect(not np.any(leaked), "A gradient reaches `next_value`, so the target would move too.")
    wanted = 2 * (value - reward - 0.9 * following) / value.size
    expect_close(own, wanted, "The gradient for `value`")


@lesson.criterion("round_through", 1, "Rounds on the way forward")
def _(answer: Answer, random: Random) -> None:
    x = random.normal(size=8) * 3
    expect_close(answer.run(x), np.round(x), "The value", {"The value is not rounded.": x})


@lesson.criterion("round_through", 2, "Rounds, and yet passes the gradient on unchanged")
def _(answer: Answer, random: Random) -> None:
    x, upstream = random.normal(size=(2, 8)) * 3
    mistakes = {"No gradient gets through. Some path from `x` must avoid the rounding.": 0 * x}
    expect_close(answer.gradients(x, upstream=upstream)[0], upstream, "The gradient", mistakes)
    expect_close(answer.run(x), np.round(x), "The value", {"The value is not rounded.": x})
