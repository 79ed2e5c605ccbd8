"""The way from a variable's operators and a program's methods to the later layers.

`fluidnb/__init__.py` fills these in, so that this layer imports nothing above it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from fluidnb.program.errors import Error

ops: ModuleType
append_backward: Callable[..., Any]
views: Callable[[], ModuleType]  # a function, because drawing libraries load on first use

open_programs: ContextVar[tuple[Any, ...]] = ContextVar("open programs", default=())


def op(name: str) -> Any:
    """The op that stands for an operator or a NumPy function."""
    function = getattr(ops, name, None)  # noqa: F821 (set on import)
    if not callable(function):
        raise Error(
            f"NumPy's `{name}` has no op, so it cannot take a variable or a named size.",
            "Write it with fluidnb's ops, or define an op for it with @fl.op.",
        )
    return function
