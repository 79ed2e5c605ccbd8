"""The gradebook, the table of exercises beside it, and a feedback page for each notebook."""

import csv
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath

from fluidnb.course.cards import feedback_page
from fluidnb.course.grading.job import Grade
from fluidnb.program import FileError

_MAX_CAUSES = 10
_GRADES = ("file", "lesson", "score", "max_score", "status", "cause", "feedback", "sha256")
_EXERCISES = ("file", "lesson", "exercise", "score", "max_score", "status", "hint")


def as_text(value: str) -> str:
    """A cell that a spreadsheet takes for text, and not for a formula, a number or a date."""
    value = value.encode(errors="backslashreplace").decode()  # a file's name may be any bytes
    value = re.sub(r"[\x00-\x1f]+", " ", value)
    is_risky = re.match(r"\s*[=+\-@＝＋－＠]", value) or re.fullmatch(r"[\d\s.,:/eE%+-]+", value)
    return f"'{value}" if is_risky else value


class _Table:
    """A CSV file that is whole after every row. Its byte order mark tells Excel the encoding."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self._columns = path, columns
        self.rows: list[dict[str, str]] = []
        if path.exists() and not path.is_file():
            raise FileError(f"`{path}` is a folder or a device.", "Give --csv a file's name.")
        if path.exists() and path.stat().st_size:
            with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                if file.readline(999).rstrip() != ",".join(columns):
                    raise FileError(
                        f"`{path}` exists, and is not as the grader wrote it.",
                        "Move it away, or give --csv another name.",
                    )
                self.rows = list(csv.DictReader(file, columns))

    def rewrite(self, rows: Iterable[dict[str, str]], back_up: bool = False) -> None:
        rows = sorted(rows, key=lambda row: row["file"])
        temporary = self.path.with_name(f".{self.path.name}.tmp")
        self._write(temporary, "w", [dict(zip(self._columns, self._columns, strict=True)), *rows])
        if back_up and self.rows:
            self.path.replace(self.path.with_name(f"{self.path.name}.bak"))
        temporary.replace(self.path)
        self.rows = rows

    def append(self, rows: Iterable[Sequence[str | float]]) -> None:
        texts = ([as_text(v) if isinstance(v, str) else f"{v:g}" for v in row] for row in rows)
        added = [dict(zip(self._columns, row, strict=True)) for row in texts]
        self.rows += added
        self._write(self.path, "a", added)

    def _write(self, path: Path, mode: str, rows: Iterable[Mapping[str, str]]) -> None:
        with path.open(mode, encoding="utf-8-sig", newline="") as file:
            csv.DictWriter(file, self._columns, extrasaction="ignore").writerows(rows)
            file.flush()
            os.fsync(file.fileno())


class Gradebook:
    def __init__(self, path: Path) -> None:
        path = path.resolve() if path.is_symlink() else path
        self.grades = _Table(path, _GRADES)
        self.exercises = _Table(path.with_name(f"{path.stem}-exercises.csv"), _EXERCISES)
        self.feedback = path.with_name(f"{path.stem}-feedback")

    def finished(self) -> dict[str, str]:
        """The digest of each file that has a row from an earlier run."""
        return {row["file"]: row["sha256"] for row in self.grades.rows if row["sha256"]}

    def start(self, keep: Callable[[str], bool]) -> None:
        """Drop the rows of the files that are not to be kept. The old tables become `.bak`."""
        self.feedback.mkdir(parents=True, exist_ok=True)
        for table in (self.grades, self.exercises):
            table.rewrite([row for row in table.rows if keep(row["file"])], back_up=True)

    def add(self, file: str, grade: Grade) -> None:
        causes = [problem.cause for problem in grade.problems]
        if len(causes) > _MAX_CAUSES:
            causes[_MAX_CAUSES:] = [f"And {len(causes) - _MAX_CAUSES} more."]
        page, card = self.feedback / _page_name(file), grade.card
        page.write_text(feedback_page(PurePath(file).name, card, causes), encoding="utf-8")
        self.exercises.append(
            (file, grade.lesson, r.exercise, r.score, r.max_score, r.status, " ".join(r.hints))
            for r in (card.results if card else ())
        )
        scores: tuple[str | float, ...] = (card.score, card.max_score) if card else (0, 0)
        if grade.status == "grader_error":  # no fault of the student's, so no zero
            scores = ("", "")
        link = f"{self.feedback.name}/{page.name}"
        row = (file, grade.lesson, *scores, grade.status, " | ".join(causes), link, grade.digest)
        self.grades.append([row])

    def sort(self) -> None:
        for table in (self.grades, self.exercises):
            table.rewrite(table.rows)


def _page_name(file: str) -> str:
    """Readable, safe on any system, and different for each path."""
    words = re.sub(r"[\W_]+", "-", "-".join(PurePath(file).parts[-2:]).removesuffix(".ipynb"))
    return f"{words[-50:].strip('-')}-{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}.html"
