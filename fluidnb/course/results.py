"""Marks, results and score cards: plain data that prints as text and displays as a card."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Mark(NamedTuple):
    """How an answer fared on one criterion."""

    claim: str
    points: float
    status: str  # "correct", "wrong", "unanswered", or why the code gave no value
    hint: str

    @property
    def is_met(self) -> bool:
        return self.status == "correct"


@dataclass(repr=False)
class Result:
    """How one exercise fared: `.score` of `.max_score`, its `.status`, and the `.hints`."""

    exercise: str
    marks: Sequence[Mark]

    @property
    def score(self) -> float:
        """The points of the criteria that are met."""
        return sum(mark.points for mark in self.marks if mark.is_met)

    @property
    def max_score(self) -> float:
        """The points of all criteria."""
        return sum(mark.points for mark in self.marks)

    @property
    def status(self) -> str:
        """Why the code gave no value, or else "correct", "partial" or "wrong"."""
        for mark in self.marks:
            if mark.status not in ("correct", "wrong"):
                return mark.status
        return "correct" if not self.hints else "partial" if self.score else "wrong"

    @property
    def hints(self) -> list[str]:
        """What the criteria that are not met have to say."""
        return [*dict.fromkeys(mark.hint for mark in self.marks if not mark.is_met)]

    def __repr__(self) -> str:
        head = f"{self.exercise}: {self.score:g} of {self.max_score:g} points"
        return "\n  ".join([head, *self.hints])

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from fluidnb.course import cards

        # nbgrader reads a test cell's plain text as its partial credit.
        return {"text/html": cards.result_card(self), "text/plain": repr(float(self.score))}


@dataclass(repr=False)
class ScoreCard:
    """A lesson's `.results`, one `Result` for each exercise, and their `.score` of `.max_score`."""

    title: str
    results: Sequence[Result]

    @property
    def score(self) -> float:
        """The points earned in all exercises."""
        return sum(result.score for result in self.results)

    @property
    def max_score(self) -> float:
        """The points that the lesson can earn."""
        return sum(result.max_score for result in self.results)

    def __repr__(self) -> str:
        head = f"{self.title}: {self.score:g} of {self.max_score:g} points"
        return "\n".join([head, *map(repr, self.results)])

    def _repr_html_(self) -> str:
        from fluidnb.course import cards

        return cards.score_card(self)
