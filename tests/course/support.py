"""Notebooks as students hand them in, and the gradebook as a spreadsheet reads it."""

import csv
import importlib
import json
import os
import re
from functools import cache

import numpy as np
import pytest

import fluidnb as fl
from fluidnb import cli, course
from fluidnb.course import handouts

SOURCES = {path.stem: path for path in handouts.sources()}


def extra(name):
    """An optional dependency. In CI, a missing one is a failure."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


class Copy:
    """A student's copy of a lesson, to edit and hand in."""

    def __init__(self, lesson="03-fan-out", solved=True):
        self.notebook = handouts.handout(SOURCES[lesson], solved)
        self.cells = self.notebook["cells"]

    def cell(self, id):
        return next(cell for cell in self.cells if cell["id"] == id)

    def source(self, id):
        return "".join(self.cell(id)["source"])

    def write(self, id, source):
        self.cell(id)["source"] = source
        return self

    def answer(self, exercise, body):
        header = self.source(exercise).split("\n")[0]
        return self.write(exercise, "\n    ".join([header, *body.split("\n")]))

    def insert(self, source, at=2):
        cell = {"cell_type": "code", "id": f"own-{len(self.cells)}", "source": source}
        self.cells.insert(at, cell | {"metadata": {}, "outputs": [], "execution_count": None})
        return self

    def remove(self, id):
        self.cells.remove(self.cell(id))
        return self

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self.notebook), encoding="utf-8")
        return path


@cache
def lesson_of(exercise):
    return next(lesson for lesson in course.lessons().values() if exercise in lesson.exercises)


def solution(exercise):
    return re.sub(r" *###.*\n?", "", Copy(lesson_of(exercise).name).source(exercise))


def defined(source):
    namespace = {"np": np, "fl": fl, "__name__": "__main__"}
    exec(source, namespace)
    return namespace


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def grade(folder, *options):
    """Grade `folder/class`, and return the rows by file name."""
    arguments = ["grade", folder / "class", "--csv", folder / "grades.csv", *options]
    assert cli.main([*map(str, arguments)]) == 0
    return {os.path.basename(row["file"]): row for row in table(folder / "grades.csv")}
