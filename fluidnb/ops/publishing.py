"""Which ops and layers are public, and what `help()` says about them."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

# Arguments that mean the same wherever they appear. One that a docstring names in backticks is
# taken to be explained there.
ARGUMENTS = {
    "axis": "Counted from 0, or from the end if negative. Reductions also take a tuple or None.",
    "keepdims": "Whether the reduced axes stay, with size 1.",
    "dtype": 'Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.',
    "shape": 'A tuple of sizes. Each is a number or a name, such as "batch".',
    "epsilon": "A small number that keeps the divisor away from 0.",
    "bias": "What is added to the result, one number for each channel or feature.",
    "stride": "How far the window moves: a number, or a (height, width) pair.",
    "padding": 'The border on each side: a number, a (height, width) pair, "same" or "valid".',
    "dilation": "The distance between a filter's taps: a number, or a (height, width) pair.",
    "groups": "How many groups the channels are split into. Each group is treated on its own.",
    "labels": "Integer classes, with the shape of the scores less their axis of classes.",
    "ignore_index": "A label whose examples get a loss of 0. They still count in fl.mean.",
}


def public_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in sorted(namespace.items())
        if getattr(value, "public", False) and not inspect.isclass(value) and name[0] != "_"
    }


def publish(
    namespace: Mapping[str, Any], arguments: Mapping[str, str] = ARGUMENTS
) -> dict[str, Any]:
    """The public functions, each with a plain signature and its common arguments explained."""
    functions = public_in(namespace)
    for name, function in functions.items():
        parameters = inspect.signature(function).parameters
        text = inspect.cleandoc(function.__doc__ or "")
        named = re.findall(r"`(\w+)", text)
        notes = [f"{p}: {arguments[p]}" for p in parameters if p in arguments and p not in named]
        function.__doc__ = "\n".join([text, "", *notes]).strip()
        function.__name__ = function.__qualname__ = name
        function.__signature__ = inspect.Signature([*map(_plain, parameters.values())])
    return functions


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    is_simple = parameter.annotation in (bool, int, float, str)
    return parameter if is_simple else parameter.replace(annotation=parameter.empty)
