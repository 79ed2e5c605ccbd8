"""One student's notebook as the grader sees it: which lesson it is, and which cells to run."""

import re
import symtable
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fluidnb.course.exercises import Lesson
from fluidnb.course.notebooks import Notebook, stamp

_ONLY_A_CHECK = re.compile(r"""\s*lesson\.(check\(["']\w+["']\)|score_card\(\))\s*""")


@dataclass(frozen=True)
class Cell:
    number: int  # from 1, counting text cells too
    source: str
    role: str | None  # "demo" or "stub" if it is still as it was handed out

    def defines(self, name: str) -> bool:
        """Judged from the text, since a cell with a syntax error is somebody's answer too."""
        pattern = rf"^(?:def[ \t]+{name}\b|{name}[ \t]*=(?!=))"
        return bool(re.search(pattern, self.source, re.MULTILINE))


def code_cells(notebook: Notebook) -> list[Cell]:
    cells = []
    for number, cell in enumerate(notebook["cells"], 1):
        source, mark = cell["source"], cell["metadata"].get("fluidnb")
        if cell.get("cell_type") == "code" and source.strip():
            role = next((r for r in ("demo", "stub") if mark == stamp(r, source)), None)
            cells.append(Cell(number, source, role))
    return cells


def identify(notebook: Notebook, lessons: Mapping[str, Lesson]) -> Lesson | None:
    """The lesson whose exercises it defines. Its metadata settles a tie; its name is ignored."""
    cells = code_cells(notebook)
    label = notebook["metadata"].get("fluidnb")

    def evidence(lesson: Lesson) -> tuple[int, bool, bool]:
        defined = sum(any(cell.defines(name) for cell in cells) for name in lesson.exercises)
        is_named = any(f'lesson("{lesson.name}")' in cell.source for cell in cells)
        return defined, label == {"lesson": lesson.name}, is_named

    ranked = sorted(lessons.values(), key=evidence, reverse=True)
    best = [evidence(lesson) for lesson in ranked[:2]]
    return ranked[0] if any(best[0]) and best.count(best[0]) == 1 else None


def cells_to_run(cells: Sequence[Cell], exercises: Collection[str]) -> list[Cell]:
    """All that the student wrote or edited, and what that reads of the lesson's demonstrations.

    Check cells are left out, as is an untouched stub of an exercise that is answered elsewhere.
    """
    written = [cell for cell in cells if cell.role is None]
    answered = [name for name in exercises if any(cell.defines(name) for cell in written)]

    def is_idle(cell: Cell) -> bool:
        if cell.role == "stub":
            own = [name for name in exercises if cell.defines(name)]
            return bool(own) and all(name in answered for name in own)
        return cell.role == "demo" or bool(_ONLY_A_CHECK.fullmatch(cell.source))

    chosen = [cell for cell in cells if not is_idle(cell)]
    names = {cell: _names(cell.source) for cell in cells if cell.role == "demo"}
    needed = set(exercises)
    for cell in chosen:  # which grows as demonstrations turn out to be needed
        needed |= _names(cell.source)[1]
        for demo in [demo for demo, (bound, _) in names.items() if bound & needed]:
            chosen.append(demo)
            del names[demo]
    return sorted(chosen, key=lambda cell: cell.number)


def _names(source: str) -> tuple[set[str], set[str]]:
    """The globals that a cell binds, and those that it reads."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            top = symtable.symtable(source, "cell", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # as with IPython's magics
        words = set(re.findall(r"\w+", source))
        return words, words
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    return bound, set(_globals_read(top))


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for child in table.get_children():
        yield from _globals_read(child)
