"""Grading one notebook: run its cells, then put each exercise's criteria to what they defined."""

import hashlib
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from fluidnb.course import notebooks
from fluidnb.course.answer import Wrong
from fluidnb.course.exercises import Lesson
from fluidnb.course.grading.inside import REQUEST
from fluidnb.course.grading.job import Grade, Problem, Settings
from fluidnb.course.grading.kernel import Kernel, started
from fluidnb.course.grading.submission import Cell, cells_to_run, code_cells, identify
from fluidnb.course.results import Result, ScoreCard
from fluidnb.program import FileError

MAX_CELLS = 2_000
MAX_CODE = 2_000_000  # characters
_FLOOD = "It printed a huge amount, which was dropped."


def grade(content: bytes, settings: Settings, cancelled: threading.Event | None = None) -> Grade:
    result = _grade(content, settings, cancelled or threading.Event())
    return replace(result, digest=hashlib.sha256(content).hexdigest())


def _grade(content: bytes, settings: Settings, cancelled: threading.Event) -> Grade:
    try:
        notebook = notebooks.parse(content)
    except FileError as error:
        return Grade([Problem("not_a_notebook", error.problem)])
    cells = code_cells(notebook)
    if len(cells) > MAX_CELLS or sum(len(cell.source) for cell in cells) > MAX_CODE:
        cause = f"It has over {MAX_CELLS:,} code cells or {MAX_CODE:,} characters of code."
        return Grade([Problem("too_large", cause)])
    lesson = identify(notebook, settings.lessons())
    if lesson is None:
        cause = "Its exercises match no one lesson. A lesson of your own needs --checks."
        return Grade([Problem("unknown_lesson", cause)])
    with ExitStack() as stack:
        sitting = _Sitting(cells_to_run(cells, lesson.exercises), settings, cancelled, stack)
        results = [sitting.judge(lesson, name, cells) for name in lesson.exercises]
    return Grade([*dict.fromkeys(sitting.problems)], lesson.name, ScoreCard(lesson.title, results))


class _Sitting:
    """A notebook in a kernel. If the kernel dies, a new one runs the cells that did not kill it."""

    def __init__(
        self,
        cells: Sequence[Cell],
        settings: Settings,
        cancelled: threading.Event,
        stack: ExitStack,
    ) -> None:
        self.problems: list[Problem] = []
        self._cells, self._settings, self._stack = list(cells), settings, stack
        self._start = partial(started, settings.limits, settings.included, cancelled)
        self._failed: dict[Cell, Problem] = {}
        self._kernel: Kernel | None = None
        self._seconds_left = settings.limits.notebook_seconds

    def judge(self, lesson: Lesson, name: str, cells: Sequence[Cell]) -> Result:
        kernel = self._ready()
        own = [cell for cell in cells if cell.defines(name)]
        if len(own) > 1:
            numbers = ", ".join(str(cell.number) for cell in own)
            cause = f"`{name}` is defined in cells {numbers}. The last answer that runs counts."
            self.problems.append(Problem("duplicate_cell", cause))
        send = partial(self._send, kernel, name, time.monotonic() + self._settings.limits.seconds)
        result = lesson.judge(name, send, np.random.default_rng(self._settings.seed))
        if result.status == "missing_cell":
            blamed = [self._failed[cell] for cell in own if cell in self._failed]
            status, cause = (blamed or [Problem("missing_cell", f"No cell defines `{name}`.")])[-1]
            self.problems += [Problem(status, cause)] * (not blamed)
            return Result(name, [mark._replace(status=status, hint=cause) for mark in result.marks])
        for mark in result.marks:
            if mark.status not in ("correct", "wrong", "unanswered"):
                self.problems.append(Problem(mark.status, f"`{name}`: {mark.hint}"))
        return result

    def _send(self, kernel: Kernel, name: str, deadline: float, request: str) -> str:
        outcome = kernel.execute(f"{REQUEST}({request!r})", deadline)
        if outcome.has_flooded:
            self.problems.append(Problem("huge_output", f"`{name}`: {_FLOOD}"))
        if outcome.problem:
            raise Wrong(outcome.problem.cause, outcome.problem.status)
        return outcome.reply

    def _ready(self) -> Kernel:
        while self._kernel is None or not self._kernel.is_alive:
            self._stack.close()
            began, is_again = time.monotonic(), self._kernel is not None
            self._kernel = kernel = self._stack.enter_context(self._start())
            if is_again:  # a notebook that keeps killing kernels runs out of time too
                self._seconds_left -= time.monotonic() - began
            for cell in list(self._cells):
                if kernel.is_alive:
                    self._run(kernel, cell)
        return self._kernel

    def _run(self, kernel: Kernel, cell: Cell) -> None:
        limits, began = self._settings.limits, time.monotonic()
        if self._seconds_left <= 0:
            cause = f"The cells took over {limits.notebook_seconds:g} s, so the rest did not run."
            self._failed[cell] = Problem("timeout", cause)
            self.problems.append(self._failed[cell])
            return
        outcome = kernel.execute(cell.source, began + limits.seconds)
        self._seconds_left -= time.monotonic() - began
        if outcome.has_flooded:
            self.problems.append(Problem("huge_output", f"Cell {cell.number}: {_FLOOD}"))
        if outcome.problem:
            status, cause = outcome.problem
            self._failed[cell] = Problem(status, f"Cell {cell.number}: {cause}")
            if status != "unanswered":
                self.problems.append(self._failed[cell])
            if not kernel.is_alive:
                self._cells.remove(cell)
