"""Where in the user's code something was made."""

import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Source(NamedTuple):
    """A line of the user's code. `code` and `offset` pin down the call within that line."""

    file: str
    line: int
    code: CodeType | None = None
    offset: int = 0

    @property
    def text(self) -> str:
        """The line itself; empty for a loaded program, whose code is not at hand."""
        return linecache.getline(self.file, self.line).strip() if self.code else ""

    @property
    def place(self) -> str:
        """The notebook cell, or the file's name without its folder."""
        ipython = sys.modules.get("IPython")
        shell = ipython and ipython.get_ipython()
        cell = shell and shell.compile.format_code_name(self.file)
        return f"cell {cell[1].strip('In[]')}" if cell else PurePath(self.file).name

    def repeats(self, earlier: "Source") -> bool:
        """Whether this is the same line, in a cell that has been run again."""
        return self.code is not earlier.code and self.text == earlier.text != ""

    def __str__(self) -> str:
        return f"{self.place}, line {self.line}" + (f": {self.text}" if self.text else "")


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def user_frames() -> Iterator[FrameType]:
    """The callers outside this package, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_ours(frame.f_code) and frame.f_globals.get("__name__") != "contextlib":
            yield frame
        frame = frame.f_back


def user_line() -> Source:
    frame = next(user_frames(), None) or sys._getframe()
    return Source(frame.f_code.co_filename, frame.f_lineno, frame.f_code, frame.f_lasti)


def definition_line(function: object) -> Source | None:
    code: CodeType | None = getattr(function, "__code__", None)
    return Source(code.co_filename, code.co_firstlineno, code) if code else None


def python_name(value: object) -> str | None:
    """What the code that is running right now calls `value`."""
    for frame in user_frames():
        for names in (frame.f_locals, frame.f_globals):
            for name, candidate in list(names.items()):
                if candidate is value and not name.startswith(("_", "@")):
                    return name
        break
    return None
