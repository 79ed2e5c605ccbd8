"""Reading notebooks, and writing the student's copy of a lesson from its one source."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from fluidnb import assets
from fluidnb.course.catalog import lessons
from fluidnb.program import FileError

Notebook: TypeAlias = dict[str, Any]

# nbgrader's markers and its stub, so that either tool can make the handouts.
_STUB = "raise NotImplementedError()"
_REGIONS = {"SOLUTION": ["# YOUR CODE HERE", _STUB], "HIDDEN TESTS": []}
_MARKER = re.compile(r"(\s*)#+\s*(BEGIN|END) (SOLUTION|HIDDEN TESTS)\b")


def parse(content: bytes) -> Notebook:
    """A notebook with each source as one string. Flaws that Jupyter forgives are forgiven."""
    try:
        notebook = json.loads(content)
    except (ValueError, RecursionError) as cause:
        why = "it is empty" if not content.strip() else f"it is not valid JSON ({cause})"
        raise FileError(f"This is not a notebook: {why}.") from None
    if not (isinstance(notebook, dict) and isinstance(notebook.get("cells"), list)):
        raise FileError("This is not a notebook of format 4: it has no list of cells.")
    notebook["cells"] = [cell for cell in notebook["cells"] if isinstance(cell, dict)]
    for part in (notebook, *notebook["cells"]):
        if not isinstance(part.get("metadata"), dict):
            part["metadata"] = {}
    for cell in notebook["cells"]:
        source = cell.get("source") or ""
        source = "".join(map(str, source)) if isinstance(source, list) else str(source)
        cell["source"] = source.replace("\r\n", "\n").encode(errors="replace").decode()
    return notebook


def stamp(role: str, source: str) -> str:
    """Marks a cell as handed out, so that the grader can tell whether it was edited."""
    return f"{role}:{hashlib.sha256(source.strip().encode()).hexdigest()[:12]}"


def handout(source: Path, solved: bool = False) -> Notebook:
    """The copy of a lesson that a student gets: no outputs, and no solutions unless `solved`."""
    try:
        notebook = parse(source.read_bytes())
        for cell in notebook["cells"]:
            _prepare(cell, solved)
    except OSError as cause:
        raise FileError(f"Cannot read `{source}`: {cause.strerror}.") from cause
    except FileError as error:
        raise FileError(f"Cannot hand out `{source}`. {error.problem}", error.remedy) from None
    notebook["metadata"].pop("widgets", None)  # saved widget state can show a solution at work
    return notebook


def _prepare(cell: dict[str, Any], solved: bool) -> None:
    is_code = cell.get("cell_type") == "code"
    blank = "\n".join(_without_regions(cell["source"], is_code))
    if is_code:
        cell.update(outputs=[], execution_count=None)
        if "demo" in cell["metadata"].get("tags", ()):
            cell["metadata"]["fluidnb"] = stamp("demo", cell["source"] if solved else blank)
        elif blank != cell["source"]:
            cell["metadata"]["fluidnb"] = stamp("stub", blank)
        if not solved and _STUB in blank.split("\n"):  # outside a function; let Run All go on
            cell["metadata"]["tags"] = [*cell["metadata"].get("tags", ()), "raises-exception"]
    cell["source"] = (cell["source"] if solved else blank).splitlines(keepends=True)


def _without_regions(source: str, is_code: bool) -> Iterator[str]:
    inside = None
    for line in source.split("\n"):
        marker = _MARKER.match(line)
        if marker is None:
            yield from [line] * (inside is None)
        elif marker[2] == "BEGIN" and inside is None:
            inside = marker[3]
            yield from (marker[1] + s for s in (_REGIONS[inside] if is_code else ["YOUR ANSWER"]))
        elif marker[2] == "END" and inside == marker[3]:
            inside = None
        else:
            raise FileError(f"`{line.strip()}` is out of place.", "Pair each BEGIN with an END.")
    if inside is not None:
        raise FileError(f"A `BEGIN {inside}` has no `END {inside}` in its cell.")


def sources() -> list[Path]:
    return [assets.folder("notebooks") / f"{name}.ipynb" for name in lessons()]


def write_course(
    folder: Path, solved: bool = False, own: Sequence[Path] = ()
) -> Iterator[tuple[Path, bool]]:
    """Write each lesson that is not there yet. Yields its path, and whether it was written."""
    suffix = "-solved" * solved
    copies = [(folder / f"{s.stem}{suffix}.ipynb", handout(s, solved)) for s in own or sources()]
    if len(dict(copies)) < len(copies):
        raise FileError("Two of the sources have the same name.", "Rename one of them.")
    for path, notebook in copies:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            yield path, _create(path, json.dumps(notebook, indent=1, ensure_ascii=False) + "\n")
        except OSError as cause:
            problem = f"Cannot write `{path}`: {cause.strerror}."
            raise FileError(problem, "Choose another folder.") from cause


def _create(path: Path, text: str) -> bool:
    try:
        file = path.open("x", encoding="utf-8", newline="\n")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(text)
    except BaseException:  # half a notebook would be kept next time, as if it were someone's work
        path.unlink()
        raise
    return True
