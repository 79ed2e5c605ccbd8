"""The gradebook, the table of exercises beside it, and a feedback page for each notebook."""

import csv
import hashlib
import io
import os
import re
import time
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from fluidnb import atomic
from fluidnb.course.cards import feedback_page
from fluidnb.course.grading.job import Grade
from fluidnb.program import FileError

_MAX_CAUSES = 10
_GRADES = ("file", "lesson", "score", "max_score", "status", "cause", "feedback", "fingerprint")
_EXERCISES = ("file", "lesson", "exercise", "score", "max_score", "status", "hint")
_NOT_TEXT = re.compile(r"\s*[=+\-@＝＋－＠']|([\d\s.,:/e%+-]+|true|false)$", re.IGNORECASE)


def as_text(value: str) -> str:
    """A cell that a spreadsheet takes for text, and not for a formula, a number or a date."""
    value = re.sub(r"[\x00-\x1f\ud800-\udfff]+", " ", value)
    return f"'{value}" if _NOT_TEXT.match(value) else value


def file_name(file: Path) -> str:
    """A path as text, whatever the locale. Bytes that are no letters are spelt out."""
    name = os.fsencode(file).decode(errors="backslashreplace")
    return re.sub(r"[\x00-\x1f]", lambda control: ascii(control[0])[1:-1], name)


def _key(name: str) -> str:
    """The same however the path was typed."""
    return os.path.abspath(name)


class _Table:
    """A CSV file's lines, by notebook. Its byte order mark tells Excel the encoding."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self._columns = path, columns
        if path.exists() and not path.is_file():
            raise FileError(f"`{path}` is a folder or a device.", "Give --csv a file's name.")
        self.found = path.read_bytes() if path.exists() else b""
        self.found_rows = self._read()
        self.lines: dict[str, str] = {}
        for row in self.found_rows:
            key = _key(row[0].removeprefix("'"))
            self.lines[key] = self.lines.get(key, "") + _line(row)

    def _read(self) -> list[list[str]]:
        text = io.StringIO(self.found.decode("utf-8-sig", "replace"), newline="")
        try:
            rows = [row for row in csv.reader(text) if any(row)]
        except csv.Error:
            rows = [[]]
        if rows and (rows[0] != [*self._columns] or {*map(len, rows)} != {len(self._columns)}):
            raise FileError(
                f"`{self.path}` exists, and is not as the grader wrote it.",
                "Move it away, or give --csv another name.",
            )
        return rows[1:]

    def put(self, name: str, rows: Iterable[Sequence[str | float]]) -> None:
        texts = ([as_text(v) if isinstance(v, str) else f"{v:g}" for v in (name, *r)] for r in rows)
        self.lines[_key(name)] = "".join(map(_line, texts))

    def save(self) -> None:
        lines = [_line(self._columns), *map(self.lines.__getitem__, sorted(self.lines))]
        atomic.write(self.path, "".join(lines).encode("utf-8-sig"))

    def back_up(self, folder: Path) -> None:
        """Under a name that no later backup takes, since a teacher may have edited the rows."""
        if self.found_rows:
            when = time.strftime("%Y-%m-%d-%H%M", time.localtime(self.path.stat().st_mtime))
            folder.mkdir(exist_ok=True)
            atomic.write(folder / f"{when}-{_hash(self.found)}-{self.path.name}", self.found)


class Gradebook:
    """An earlier run's row stays until a new one replaces it, so a kill loses neither."""

    def __init__(self, path: Path) -> None:
        self.grades = _Table(path, _GRADES)
        self.exercises = _Table(path.with_name(f"{path.stem}-exercises.csv"), _EXERCISES)
        self.feedback = path.with_name(f"{path.stem}-feedback")
        self.backups = path.with_name(f"{path.stem}-backups")
        self._tables = (self.exercises, self.grades)  # a row in the second vouches for the first

    def owns(self, file: Path) -> bool:
        own = (self.grades.path, self.exercises.path, self.feedback, self.backups)
        return not {*map(os.path.abspath, own)}.isdisjoint(
            map(os.path.abspath, (file, file.parent))
        )

    def holds(self, file: Path, fingerprint: str) -> bool:
        """Whether the file's row was made from the same notebook, in the same way."""
        line = self.grades.lines.get(_key(file_name(file)), "")
        return line.rstrip().endswith(f",{fingerprint}")

    def start(self) -> None:
        self.feedback.mkdir(parents=True, exist_ok=True)
        for table in self._tables:
            table.back_up(self.backups)
        self.save()

    def add(self, file: Path, grade: Grade) -> None:
        causes = [problem.cause for problem in grade.problems]
        if len(causes) > _MAX_CAUSES:
            causes[_MAX_CAUSES:] = [f"And {len(causes) - _MAX_CAUSES} more."]
        name, card, page = file_name(file), grade.card, self.feedback / _page_name(file)
        atomic.write(page, feedback_page(file_name(Path(file.name)), card, causes).encode())
        details = [
            (grade.lesson, r.exercise, r.score, r.max_score, r.status, " ".join(r.hints))
            for r in (card.results if card else ())
        ]
        self.exercises.put(name, details)
        scores: tuple[str | float, ...] = (card.score, card.max_score) if card else (0, 0)
        if grade.status == "grader_error":  # no fault of the student's, so no zero
            scores = ("", "")
        link = file_name(Path(self.feedback.name, page.name))
        row = (grade.lesson, *scores, grade.status, " | ".join(causes), link, grade.fingerprint)
        self.grades.put(name, [row])

    def keep_only(self, files: Iterable[Path]) -> None:
        keys = {_key(file_name(file)) for file in files}
        for table in self._tables:
            table.lines = {key: lines for key, lines in table.lines.items() if key in keys}
        self.save()

    def save(self) -> None:
        for table in self._tables:
            table.save()


def _line(cells: Iterable[str]) -> str:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _page_name(file: Path) -> str:
    """Readable, safe on any system, and different for each path."""
    path = unicodedata.normalize("NFC", f"{file.parent.name}-{file.stem}")
    words = re.sub(r"[\W_]+", "-", path)[-50:].strip("-")
    return f"{words}-{_hash(os.fsencode(file.absolute()))}.html"
