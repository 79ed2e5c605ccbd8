"""What goes to a worker and what comes back. It is all plain data, made by the grader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fluidnb.course import catalog
from fluidnb.course.exercises import Lesson
from fluidnb.course.results import ScoreCard


class Cancelled(BaseException):
    """The batch was interrupted. It is no `Exception`, so no criterion takes it for a fault."""


class Problem(NamedTuple):
    status: str
    cause: str


class Limits(NamedTuple):
    seconds: float = 30  # for a cell, or for an exercise's checks
    memory: float = 2048  # MiB, for a kernel with its child processes

    @property
    def notebook_seconds(self) -> float:
        """For all of a notebook's cells together."""
        return 10 * self.seconds


@dataclass(frozen=True)
class Settings:
    limits: Limits = field(default_factory=Limits)
    checks: Mapping[str, bytes] = field(default_factory=dict)  # instructors' files, by name
    included: Mapping[str, bytes] = field(default_factory=dict)  # for each scratch folder
    seed: int | None = None

    def lessons(self) -> dict[str, Lesson]:
        found = dict(catalog.lessons())
        for file, source in self.checks.items():
            found |= catalog.lessons_in(source, file)
        return found


@dataclass(frozen=True)
class Grade:
    problems: Sequence[Problem]
    lesson: str = ""
    card: ScoreCard | None = None
    digest: str = ""  # of the file that was graded

    @property
    def status(self) -> str:
        return " ".join(dict.fromkeys(problem.status for problem in self.problems)) or "ok"
