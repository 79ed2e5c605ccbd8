"""All-or-nothing changes: a call that fails leaves every program as it was."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class _Journal(threading.local):
    undo: list[tuple[Callable[..., object], tuple[Any, ...]]] | None = None


_journal = _Journal()


def on_failure(undo: Callable[..., object], *arguments: Any) -> None:
    """Call `undo` if the enclosing atomic call fails."""
    if _journal.undo is not None:
        _journal.undo.append((undo, arguments))


def atomic(function: Callable[P, R]) -> Callable[P, R]:
    """Undo what `function` added to programs if it raises or is interrupted."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        outer = _journal.undo
        entries = _journal.undo = [] if outer is None else outer
        start = len(entries)
        try:
            return function(*args, **kwargs)
        except BaseException:
            while len(entries) > start:
                undo, arguments = entries.pop()
                undo(*arguments)
            raise
        finally:
            _journal.undo = outer

    return wrapper


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making a large graph, all of it live: collecting on the way takes half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
