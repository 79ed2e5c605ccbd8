"""Finding lessons: the ten that come with fluidnb, and those in an instructor's file."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from fluidnb.course.exercises import Lesson
from fluidnb.program import Error, FileError
from fluidnb.program.errors import suggest


@cache
def lessons() -> dict[str, Lesson]:
    """The built-in lessons in order, by the names of their notebooks."""
    modules = pkgutil.iter_modules([str(Path(__file__).with_name("checks"))])
    loaded = (importlib.import_module(f"{__package__}.checks.{module.name}") for module in modules)
    found = [module.lesson for module in loaded if hasattr(module, "lesson")]
    return {one.name: one for one in sorted(found, key=lambda one: one.name)}


def lesson(name: str) -> Lesson:
    """A built-in lesson, such as "04-gradient-rules"."""
    if name not in lessons():
        choices = f"There are: {', '.join(lessons())}."
        raise Error(f"There is no lesson `{name}`.", suggest(name, lessons(), choices))
    return lessons()[name]


@cache
def lessons_in(source: bytes, file: str) -> dict[str, Lesson]:
    """Run an instructor's file of checks. It is given as source so that it can travel."""
    namespace: dict[str, object] = {"__name__": Path(file).stem, "__file__": file}
    try:
        exec(compile(source, file, "exec"), namespace)
    except Exception as cause:
        raise FileError(f"The checks in `{file}` fail: {type(cause).__name__}: {cause}") from cause
    found = {one.name: one for one in namespace.values() if isinstance(one, Lesson)}
    if not any(one.exercises for one in found.values()):
        raise FileError(
            f"`{file}` defines no lesson with an exercise.",
            'It needs `lesson = Lesson("name")` and a `@lesson.criterion(...)`.',
        )
    return found
