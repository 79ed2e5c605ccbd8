"""The student's process: an IPython kernel that shows nothing and answers the grader's requests."""

import builtins
import io
import os
import sys
from typing import Any

import numpy as np

import fluidnb as fl
from fluidnb.course.grading.confinement import confine
from fluidnb.course.serving import serve

HUGE_OUTPUT = 1_000_000  # characters from one cell
REQUEST = "__fluidnb_request__"
SCRATCH = "FLUIDNB_SCRATCH"  # the variable that names the folder to be confined to


class _Sink(io.TextIOBase):
    """Drops what is printed, and tells the grader if there was a lot."""

    encoding = "utf-8"

    def __init__(self, shell: Any) -> None:
        self._shell, self._characters = shell, 0
        shell.events.register("pre_execute", self._reset)

    def _reset(self) -> None:
        self._characters = 0

    def write(self, text: str) -> int:
        if self._characters <= HUGE_OUTPUT < self._characters + len(text):
            self._shell.payload_manager.write_payload({"source": "huge_output"})
        self._characters += len(text)
        return len(text)


def _forgive_what_is_missing(shell: Any) -> None:
    """Let a cell go on past a statement that needs a module, a file, a magic or a name that the
    student's computer had. The first such error is still reported."""
    from IPython.core.error import UsageError

    run_statement = shell.run_code

    async def run(code: object, result: Any, **options: object) -> bool:
        earlier, result.error_in_exec = result.error_in_exec, None
        has_failed = await run_statement(code, result, **options)
        is_forgiven = isinstance(
            result.error_in_exec, ImportError | OSError | NameError | UsageError
        )
        result.error_in_exec = earlier or result.error_in_exec
        return has_failed and not is_forgiven

    shell.run_code = run


def main() -> None:
    sys.modules["debugpy"] = None  # type: ignore[assignment]  # its import is slow, and optional
    from ipykernel.kernelapp import IPKernelApp

    if scratch := os.environ.get(SCRATCH):
        confine(scratch)  # before there are threads, which it would not bind
    app: Any = IPKernelApp.instance()
    app.initialize()
    shell = app.shell

    def respond(request: str) -> None:
        reply = serve(shell.user_ns, request)
        shell.payload_manager.write_payload({"source": "reply", "text": reply})

    # As built-ins these outlive `%reset`, and losing the cell that imports them costs nothing.
    vars(builtins).update({"np": np, "fl": fl, REQUEST: respond})
    shell.display_formatter.format = lambda *_, **__: ({}, {})
    shell.display_pub.publish = lambda *_, **__: None
    shell.ask_exit = lambda: None  # a stray `exit()` need not cost its cell's answer
    shell.InteractiveTB.set_mode("Minimal")
    sys.stdout = sys.stderr = _Sink(shell)
    _forgive_what_is_missing(shell)
    app.start()


if __name__ == "__main__":
    main()
