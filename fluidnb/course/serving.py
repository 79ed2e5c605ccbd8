"""The student's side of a check: run their code on the inputs given, and send back the values.

Nothing here judges, and nothing here is trusted.
"""

import io
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any

import numpy as np

import fluidnb as fl
from fluidnb.course import wire
from fluidnb.program import Array
from fluidnb.program.source import is_ours


class _Unfit(Exception):
    """The answer ran, but is not the kind of thing that the exercise asks for."""


def serve(namespace: Mapping[str, Any], request: str) -> str:
    """The reply to a request from an `Answer`: (outcome, a value or a message)."""
    name, action, options = wire.decode(request, lambda code: eval(code, {"np": np, "fl": fl}))
    if name not in namespace:
        return wire.encode(("missing", None))
    if namespace[name] is ...:
        return wire.encode(("unanswered", None))
    try:
        # nbgrader gives no points to a cell that writes a warning.
        with np.errstate(all="ignore"), redirect_stderr(io.StringIO()):
            return wire.encode(("value", _ACTIONS[action](namespace[name], **options)))
    except wire.TooLarge:
        return wire.encode(("huge", None))
    except wire.Unsendable as unsendable:
        message = f"{unsendable}. Return real numbers, text, arrays, lists or dicts."
    except _Unfit as unfit:
        message = str(unfit)
    except (Exception, SystemExit) as error:
        if type(error) is NotImplementedError:
            return wire.encode(("unanswered", None))
        return wire.encode(("raised", (type(error).__name__, _describe(error))))
    return wire.encode(("unfit", message))


def _describe(error: BaseException) -> str:
    """The error's words, and the student's line that led to it."""
    words = f"{error.problem} {error.remedy}" if isinstance(error, fl.Error) else str(error)
    frames = [
        place
        for place in traceback.walk_tb(error.__traceback__)
        if not is_ours(place[0].f_code) and place[0].f_globals.get("__name__") == "__main__"
    ]
    line = traceback.StackSummary.extract(iter(frames[-1:]))
    return words.strip()[:600] + "".join(f"\nIn `{at.line[:200]}`" for at in line if at.line)


class _Graph:
    """A program made by calling the student's function, with a variable for each array."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        feed: Mapping[str, Array] | None = None,
        parameters: Mapping[str, Array] | None = None,
    ) -> None:
        self.feed = dict(feed or {})
        self.floats: list[fl.Variable] = []
        with fl.Program() as self.program:
            self.result = function(*(self._input(i, a) for i, a in enumerate(arguments, 1)))
        if isinstance(self.result, fl.Variable) and self.result.program is not self.program:
            raise _Unfit(
                "It returns a variable of another program. Use none of the notebook's variables, "
                "and open no `fl.Program` inside the function."
            )
        for kind, given in (("data", feed), ("parameter", parameters)):
            for name, value in (given or {}).items():
                variable = self.program.variables.get(name)
                if variable is None or variable.kind != kind:
                    raise _Unfit(f"It must declare `{name}` with `fl.{kind}`.")
                if kind == "parameter":
                    variable.value = value

    def _input(self, place: int, argument: object) -> object:
        name = f"argument_{place}"
        if not isinstance(argument, np.ndarray):
            return argument
        if argument.dtype.kind != "f":
            self.feed[name] = argument
            return fl.data(name, argument.shape, dtype=argument.dtype)
        self.floats.append(fl.parameter(name, value=argument))
        return self.floats[-1]

    def evaluate(self, item: object) -> Any:
        if isinstance(item, tuple | list):
            return tuple(map(self.evaluate, item))
        if isinstance(item, Mapping):
            return {key: self.evaluate(value) for key, value in item.items()}
        if not isinstance(item, fl.Variable):
            return item
        return fl.Executor().run(self.program, self.feed, [item])[0]

    def loss(self, upstream: Array | None) -> fl.Variable:
        if not isinstance(self.result, fl.Variable):
            raise _Unfit(f"It must return one variable, not {type(self.result).__name__}.")
        return self.result if upstream is None else fl.sum(self.result * upstream)


def _run(function: Callable[..., Any], **options: Any) -> object:
    graph = _Graph(function, **options)
    return graph.evaluate(graph.result)


def _gradients(function: Callable[..., Any], upstream: Array | None, **options: Any) -> object:
    graph = _Graph(function, **options)
    found = {v.name: gradient for v, gradient in fl.append_backward(graph.loss(upstream))}
    return [
        np.zeros_like(v.value) if found.get(v.name) is None else graph.evaluate(found[v.name])
        for v in graph.floats
    ]


def _diagnose(function: Callable[..., Any], **options: Any) -> object:
    graph = _Graph(function, **options)
    findings = fl.diagnose(graph.loss(None), graph.feed).findings
    return [finding.headline for finding in findings if finding.severity != "note"]


_ACTIONS: dict[str, Callable[..., object]] = {
    "value": lambda value: value,
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "run": _run,
    "gradients": _gradients,
    "diagnose": _diagnose,
}
