"""Lesson 5: numeric checks."""

import numpy as np

from fluidnb.course.answer import Answer
from fluidnb.course.exercises import Lesson, Random
from fluidnb.course.expectations import as_numbers, expect, expect_close
from fluidnb.course.wire import Code

lesson = Lesson("05-numeric-checks", "5. Numeric checks: step size, precision and kinks")


def _expect_differences(answer: Answer, random: Random, shape: tuple[int, ...], h: float) -> None:
    x, scale = random.uniform(0.5, 1.5, shape), random.uniform(0.5, 1)
    source = f"lambda x: np.sum(x**3) + {scale} * np.sum(x) ** 2"
    exact = 3 * x**2 + 2 * scale * x.sum()
    wanted, bend = exact + h**2, h * (3 * x + scale)
    remedy = "Step to both sides of x."
    mistakes = {
        f"That is a forward difference. {remedy}": wanted + bend,
        f"That is a backward difference. {remedy}": wanted - bend,
        "From x - h to x + h is a distance of 2h.": 2 * wanted,
        "The step that is passed in as `h` is not the one used.": exact,
    }
    got = answer.call(Code(source), x, h)
    hint = "Return a slope for each element, moving one element at a time."
    expect(as_numbers(got, "The gradient").ndim, hint)
    expect_close(got, wanted, "The gradient", mistakes, tolerance=1e-5 if h > 0.01 else 1e-3)


@lesson.criterion("numeric_gradient", 1, "Close to the true gradient for a small step")
def _(answer: Answer, random: Random) -> None:
    _expect_differences(answer, random, (4,), 1e-5)


@lesson.criterion("numeric_gradient", 1, "Is a central difference, as a large step shows")
def _(answer: Answer, random: Random) -> None:
    _expect_differences(answer, random, (4,), random.uniform(0.1, 0.3))


@lesson.criterion("numeric_gradient", 1, "Works for a matrix")
def _(answer: Answer, random: Random) -> None:
    _expect_differences(answer, random, (2, 3), 1e-5)


def _expect_step(answer: Answer, epsilon: float, size: float, third: float) -> None:
    def error(h: float) -> float:
        return epsilon * size / h + h**2 * third / 6

    got = as_numbers(answer.call(epsilon, size, third), "The step")
    expect(got.shape == () and 0 < got < np.inf, "Return one positive number.")
    step, best = float(got), (3 * epsilon * size / third) ** (1 / 3)
    if error(step) > 1.2 * error(best):
        expect(step > best, "The step is too small: rounding error dominates there.")
        expect(False, "The step is too large: truncation error dominates there.")


@lesson.criterion("best_step", 1, "Within 20% of the least error, as the precision varies")
def _(answer: Answer, random: Random) -> None:
    for exponent in (-16, -11, -7):
        _expect_step(answer, 10.0**exponent * random.uniform(1, 5), 1.0, 1.0)


@lesson.criterion("best_step", 2, "Also for large values and for sharp bends")
def _(answer: Answer, random: Random) -> None:
    _expect_step(answer, 2.2e-16, 10 ** random.uniform(4, 8), 1.0)
    _expect_step(answer, 1.2e-7, 1.0, 10 ** random.uniform(2, 4))


def _accepts(answer: Answer, source: str, x: float, slope: float) -> bool:
    got = answer.call(Code(source), x, slope)
    expect(isinstance(got, bool), "Return True or False.")
    return bool(got)


@lesson.criterion("slope_is_valid", 1, "Tells right from wrong on a smooth function")
def _(answer: Answer, random: Random) -> None:
    for wrong_by in random.permutation([0, 0, 0, 0.05, -0.05, 0.5]):
        x = random.uniform(-1, 1)
        verdict = _accepts(answer, "np.sin", x, np.cos(x) + wrong_by)
        expect(verdict or wrong_by, "It rejects the true slope of a smooth function.")
        expect(not (verdict and wrong_by), "It accepts a wrong slope of a smooth function.")


def _expect_kink(answer: Answer, random: Random, left: float, right: float, hint: str) -> None:
    x = random.uniform(-1, 1)
    source = f"lambda x: ({left} if x < {x} else {right}) * (x - {x})"
    for share in random.permutation([0, 1, 0.5, random.uniform(0.1, 0.4), -0.2, 1.2]):
        verdict = _accepts(answer, source, x, left + share * (right - left))
        expect(verdict or not 0 <= share <= 1, hint)
        expect(not verdict or 0 <= share <= 1, "It accepts a slope that neither side comes near.")


@lesson.criterion("slope_is_valid", 1, "Judges slopes at a kink like relu's")
def _(answer: Answer, random: Random) -> None:
    hint = "It rejects a valid slope at a kink. A central difference sees only their average."
    _expect_kink(answer, random, random.uniform(-1, 0), random.uniform(1, 2), hint)


@lesson.criterion("slope_is_valid", 1, "Judges slopes at a kink that bends downwards")
def _(answer: Answer, random: Random) -> None:
    hint = "It rejects a valid slope where the left slope is the larger one."
    _expect_kink(answer, random, random.uniform(1, 2), random.uniform(-1, 0), hint)
