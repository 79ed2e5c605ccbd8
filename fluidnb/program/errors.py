"""Errors for a user's mistakes: the rule, the offenders, the user's line and a remedy."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from fluidnb.program.source import Source, python_name, user_line

if TYPE_CHECKING:
    from fluidnb.program.variable import Variable


class Error(Exception):
    """Base class of every error raised for a user's mistake or a bad file."""

    def __init__(
        self,
        problem: str,
        remedy: str = "",
        *,
        offenders: Iterable[Variable] = (),
        source: Source | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy
        self.blame(offenders, source or user_line())

    def blame(self, offenders: Iterable[Variable], source: Source) -> None:
        """Point at these variables and this line, in place of any named so far."""
        self._offenders = [f"{called(v)}: {v.type}" for v in dict.fromkeys(offenders)]
        self._line = str(source)
        self.source = Source(source.file, source.line)  # without code, so that errors pickle

    def retold(self, kind: type[Error], context: str) -> Error:
        """The same offenders, line and remedy, with a sentence before the problem."""
        error = kind(f"{context} {self.problem}", self.remedy)
        error._offenders, error._line, error.source = self._offenders, self._line, self.source
        return error

    def __str__(self) -> str:
        lines = [self.problem, *(f"    {text}" for text in self._offenders), f"  In {self._line}"]
        return "\n".join([*lines, f"  {self.remedy}"] if self.remedy else lines)


class ShapeError(Error):
    """An op was given a shape, dtype or attribute that it cannot take."""


class FeedError(Error):
    """A feed or a fetch does not fit the program."""


class GradientError(Error):
    """A gradient cannot be generated, or was generated from a rule that has since changed."""


class RunError(Error):
    """An op failed on the values that it was given."""


class FileError(Error):
    """A program cannot be saved, or a file cannot be loaded."""


class DeviceError(Error):
    """The requested device cannot be used."""


def called(variable: Variable) -> str:
    """The name that the user knows a variable by."""
    if variable.kind in ("data", "parameter", "state"):
        return variable.name
    return python_name(variable) or variable.label or variable.name


def suggest(name: object, known: Iterable[str], otherwise: str = "") -> str:
    """A remedy that offers the known name nearest to a misspelt one."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    typed = str(name).lower()
    near = difflib.get_close_matches(typed, by_lower_case, n=5)
    near.sort(key=lambda candidate: sorted(candidate) != sorted(typed))  # swapped letters first
    return f"Did you mean `{by_lower_case[near[0]]}`?" if near else otherwise
