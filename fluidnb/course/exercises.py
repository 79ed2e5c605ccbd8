"""A lesson's exercises. The same criteria judge in a student's notebook and in the grader."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fluidnb.course.answer import Answer, Wrong
from fluidnb.course.results import Mark, Result, ScoreCard
from fluidnb.course.serving import serve
from fluidnb.program import Error
from fluidnb.program.errors import suggest

Random: TypeAlias = "np.random.Generator"
Test: TypeAlias = Callable[[Answer, Random], None]

# After these there is nothing to learn from trying the next criterion.
_FINAL = ("unanswered", "missing_cell", "timeout", "dead_kernel", "out_of_memory", "input")


class Criterion(NamedTuple):
    claim: str
    points: float
    test: Test


class Lesson:
    """Exercises by name. An exercise's name is that of the function that the student writes."""

    def __init__(self, name: str, title: str = "") -> None:
        self.name, self.title = name, title or name
        self.exercises: dict[str, list[Criterion]] = {}

    def criterion(self, exercise: str, points: float, claim: str) -> Callable[[Test], Test]:
        """Decorator for `test(answer, random)`, which earns `points` unless it raises `Wrong`."""
        if not (isinstance(exercise, str) and exercise.isidentifier()):
            raise Error(
                f"An exercise is named after what the student defines, but got {exercise!r}.",
                'Write `@lesson.criterion("my_function", 2, "What must hold")`.',
            )
        if not (isinstance(points, int | float) and 0 < points < math.inf):
            raise Error(f"A criterion's points are a positive number, but got {points!r}.")

        def add(test: Test) -> Test:
            # Running an instructor's cell again replaces the criterion.
            known = {c.claim: c for c in self.exercises.get(exercise, [])}
            self.exercises[exercise] = [*(known | {claim: Criterion(claim, points, test)}).values()]
            return test

        return add

    def points(self, exercise: str) -> float:
        return sum(criterion.points for criterion in self.exercises[exercise])

    def check(self, exercise: str, namespace: Mapping[str, Any] | None = None) -> Result:
        """Judge one answer, found among the caller's globals, on fresh random inputs."""
        if exercise not in self.exercises:
            raise Error(
                f"The lesson `{self.name}` has no exercise `{exercise}`.",
                suggest(exercise, self.exercises, f"It has: {', '.join(self.exercises)}."),
            )
        namespace = sys._getframe(1).f_globals if namespace is None else namespace
        return self.judge(exercise, partial(serve, namespace), np.random.default_rng())

    def score_card(self, namespace: Mapping[str, Any] | None = None) -> ScoreCard:
        """Judge every answer as it is now."""
        namespace = sys._getframe(1).f_globals if namespace is None else namespace
        return ScoreCard(self.title, [self.check(name, namespace) for name in self.exercises])

    def judge(self, exercise: str, send: Callable[[str], str], random: Random) -> Result:
        """Try each criterion on the answer that `send` reaches."""
        marks: list[Mark] = []
        for claim, points, test in self.exercises[exercise]:
            if marks and marks[-1].status in _FINAL:
                marks.append(marks[-1]._replace(claim=claim, points=points))
            else:
                marks.append(Mark(claim, points, *_outcome(test, Answer(exercise, send), random)))
        return Result(exercise, marks)

    def __repr__(self) -> str:
        total = sum(map(self.points, self.exercises))
        return f"<Lesson {self.name}: {len(self.exercises)} exercises, {total:g} points>"


def _outcome(test: Test, answer: Answer, random: Random) -> tuple[str, str]:
    try:
        with np.errstate(all="ignore"):
            returned: object = test(answer, random)  # type: ignore[func-returns-value]
    except Wrong as wrong:
        return wrong.status, wrong.hint
    except AssertionError as failed:
        return "wrong", str(failed) or "The result is not the expected one."
    except Exception as error:  # an answer can be any value, and a test cannot foresee them all
        return "error", f"The check cannot use this result: {type(error).__name__}: {error}"[:300]
    if returned is not None:  # `return got == wanted` would otherwise always earn its points
        raise Error(
            f"A criterion of `{answer.name}` returned a value.",
            "A criterion passes by returning nothing. Use `expect(condition, hint)`.",
        )
    return "correct", ""
