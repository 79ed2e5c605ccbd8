"""`fluidnb course` and `fluidnb grade`. The grader's libraries load only when it runs."""

from __future__ import annotations

import argparse
import math
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fluidnb.course.grading.job import Grade, Limits, Settings
from fluidnb.course.notebooks import write_course
from fluidnb.program import FileError


def register(commands: Any) -> None:
    """Add both commands to the result of `add_subparsers`."""
    command = commands.add_parser("course", help="write the lessons, and keep any that are there")
    command.add_argument("dir", type=Path, metavar="DIR", help="where the notebooks go")
    command.add_argument("--solutions", action="store_true", help="write the solved notebooks")
    _add_files(command, "--source", "hand out this notebook of yours instead")
    command.set_defaults(run=course)

    command = commands.add_parser(
        "grade",
        help="grade notebooks into a gradebook",
        epilog="This runs students' code with your permissions. Use a container for a real class.",
    )
    add, limits = command.add_argument, Limits()
    add("paths", type=Path, nargs="+", metavar="PATH", help="notebooks, or folders of them")
    add("--csv", type=Path, required=True, metavar="FILE", help="details and feedback go beside it")
    add("--resume", action="store_true", help="keep the rows of files that have not changed")
    add("--jobs", type=_above(0, int), metavar="N", help="notebooks at once (default: one a core)")
    add("--scheduler", metavar="ADDRESS", help="grade on this Dask cluster")
    for option, unit, least, default, words in (
        ("--timeout", "SECONDS", 0, limits.seconds, "for each cell and each exercise"),
        ("--memory", "MIB", 128, limits.memory, "for each notebook"),
    ):
        words += f" (default: {default:g})"
        add(option, type=_above(least, float), default=default, metavar=unit, help=words)
    add("--seed", type=_above(-1, int), help="the same inputs for all (default: fresh ones)")
    _add_files(command, "--checks", "a Python file with your own lessons")
    _add_files(command, "--include", "a file to copy into each notebook's scratch folder")
    command.set_defaults(run=grade)


def _add_files(command: argparse.ArgumentParser, option: str, words: str) -> None:
    words += "; may be repeated"
    command.add_argument(option, type=Path, action="append", default=[], metavar="FILE", help=words)


def _above(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be more than {least}, but is {text}")
        return kind(text)

    return number


def course(arguments: argparse.Namespace) -> None:
    for path, is_new in write_course(arguments.dir, arguments.solutions, arguments.source):
        _say(f"wrote {path}" if is_new else f"kept  {path}, which was already there")
    _say(f"To open them: fluidnb lab --dir {shlex.quote(str(arguments.dir))}")


def grade(arguments: argparse.Namespace) -> None:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _grade(arguments)
    except KeyboardInterrupt:
        _say(f"Interrupted. Finished rows are in {arguments.csv}; add --resume to go on.")
        raise SystemExit(130) from None
    except OSError as cause:
        file = cause.filename or arguments.csv
        raise FileError(f"Cannot use `{file}`: {cause.strerror or cause}.") from cause
    finally:
        signal.signal(signal.SIGTERM, before)


def _grade(arguments: argparse.Namespace) -> None:
    from fluidnb.course.grading import batch
    from fluidnb.course.grading.gradebook import Gradebook, as_text

    limits = Limits(arguments.timeout, arguments.memory)
    settings = Settings(limits, _read(arguments.checks), _read(arguments.include), arguments.seed)
    settings.lessons()  # a fault in the checks is best known now
    files, others = batch.find(arguments.paths)
    if not any(file.exists() for file in files):
        places = ", ".join(f"`{path}`" for path in arguments.paths)
        raise FileError(f"There is no notebook in {places}.", "Check the path.")
    book = Gradebook(arguments.csv)
    own = (book.grades.path, book.exercises.path)
    others = [f for f in others if f.parent != book.feedback and f.with_suffix(".csv") not in own]
    for file in others[:10]:
        _say(f"Not a notebook, so left out: {file}")
    if others[10:]:
        _say(f"And {len(others) - 10} more.")
    finished = book.finished() if arguments.resume else {}
    names = {file: as_text(str(file)) for file in files}
    todo = [f for f in files if names[f] not in finished or finished[names[f]] != batch.digest(f)]
    kept = finished.keys() - {names[file] for file in todo}
    with batch.workers(arguments.jobs, arguments.scheduler) as submit:
        book.start(kept.__contains__)
        for done, (file, result) in enumerate(batch.grade_all(todo, settings, submit), 1):
            book.add(str(file), result)
            _say(f"[{done}/{len(todo)}] {file}: {_summary(result)}")
    book.sort()
    _say(f"Gradebook: {book.grades.path}")
    _say(f"Exercises: {book.exercises.path}")
    _say(f"Feedback:  {book.feedback}")
    if failed := sum(row["status"] == "grader_error" for row in book.grades.rows):
        raise FileError(f"The grader failed on {failed} of them.", "See `cause`, then --resume.")


def _read(files: Sequence[Path]) -> dict[str, bytes]:
    contents = {file.name: file.read_bytes() for file in files}
    if len(contents) < len(set(files)):
        raise FileError("Two of the files given have the same name.", "Rename one of them.")
    return contents


def _summary(grade: Grade) -> str:
    if grade.card is None:
        return f"{grade.status}. {grade.problems[0].cause}"
    return f"{grade.card.score:g}/{grade.card.max_score:g} {grade.status}"


def _say(line: str) -> None:
    """A file's name may hold anything, and must neither steer the terminal nor fail to print."""
    line = "".join(c if c.isprintable() else "?" for c in line)
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError):  # a batch goes on when nobody is reading
        print(line.encode(encoding, "replace").decode(encoding), flush=True)
