"""Graded lessons: the checks that students run, and what instructors need to write their own."""

from fluidnb.course.answer import Answer, Wrong
from fluidnb.course.catalog import lesson, lessons
from fluidnb.course.exercises import Lesson
from fluidnb.course.expectations import expect, expect_close, expect_rule
from fluidnb.course.pictures import images, plot
from fluidnb.course.results import Result, ScoreCard
from fluidnb.course.wire import Code

__all__ = [
    "Answer",
    "Code",
    "Lesson",
    "Result",
    "ScoreCard",
    "Wrong",
    "expect",
    "expect_close",
    "expect_rule",
    "images",
    "lesson",
    "lessons",
    "plot",
]
