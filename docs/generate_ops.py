"""Writes what follows from the registry: the tables of ops.md, and the package's type stub."""

import inspect
import textwrap
from pathlib import Path

import fluidnb as fl
from fluidnb.ops.publishing import ARGUMENTS

PAGE = Path(__file__).with_name("ops.md")
STUB = Path(__file__).parents[1] / "fluidnb" / "__init__.pyi"
MARK = "<!-- The rest of this page is written by docs/generate_ops.py. -->"
FAMILIES = {
    "arithmetic": "Arithmetic",
    "elementary": "Elementary functions",
    "activations": "Activations",
    "logic": "Comparison, logic and conversion",
    "reductions": "Reductions",
    "sorting": "Sorting",
    "products": "Products",
    "linalg": "Linear algebra, also in `fl.linalg`",
    "layout": "Shapes, joining and splitting",
    "rearranging": "Borders, repeats and diagonals",
    "indexing": "Indexing",
    "creation": "Creation",
    "randomness": "Randomness",
    "normalization": "Softmax, attention and normalisation",
    "losses": "Losses",
    "convolution": "Convolution and pooling",
    "effects": "The run's mode",
}


def public_ops():
    """Each family's functions, under the names that `fluidnb` exports them by."""
    families = {family: {} for family in FAMILIES}
    for name, function in fl.ops.PUBLIC.items():
        families[function.__module__.rpartition(".")[2]][name] = function
    return families


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def description(function):
    """The docstring, less the arguments that have one entry for all ops."""
    lines = [line for line in function.__doc__.splitlines() if line.split(":")[0] not in ARGUMENTS]
    text = " ".join(" ".join(lines).split()).rstrip(".")
    return text.replace("|", r"\|").replace("~", r"\~")


def in_place_table(families):
    ops = {**families["activations"], **families["elementary"], "pow": fl.pow}
    names = [name for name, op in sorted(ops.items()) if len(op.input_names) == 1]
    yield "| In place | Ops |\n|---|---|"
    for answer, verdict in ((True, "Yes"), (False, "No")):
        chosen = [f"`{name}`" for name in names if fl.registry.is_in_place(name) == answer]
        yield f"| {verdict} | {', '.join(chosen)} |"


def tables():
    families = public_ops()
    yield "\n## Which activations run in place\n"
    yield "An op may overwrite its input if its gradient does not read that input."
    yield "`fl.registry.is_in_place(type)` finds this out from the rule, at default attributes.\n"
    yield from in_place_table(families)
    yield "\n## Common arguments\n\n| Argument | Meaning |\n|---|---|"
    yield from (f"| `{name}` | {meaning} |" for name, meaning in ARGUMENTS.items())
    for family, functions in families.items():
        yield f"\n## {FAMILIES[family]}\n\n| Op | Result |\n|---|---|"
        for name, function in sorted(functions.items()):
            yield f"| `{call(name, function)}` | {description(function)} |"
    yield "\n## Primitives\n\nOnly these ops have kernels. The others are composed of ops.\n"
    primitives = sorted(name for name, op in fl.registry.builtin_ops.items() if op.primitive)
    yield textwrap.fill(", ".join(f"`{name}`" for name in primitives), 100)


def page():
    return "\n".join([PAGE.read_text("utf-8").partition(MARK)[0] + MARK, *tables(), ""])


class Source(str):
    """Text that a signature prints without quotes."""

    __repr__ = str.__str__


def declaration(name, function):
    """An op as a function. To a type checker, its own definition is an object, or takes `xp`."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=Source("Any")) for p in signature.parameters.values()]
    several = getattr(function, "multiple", False) or name == "split"
    result = Source("Sequence[Variable]" if several else "Variable")
    signature = signature.replace(parameters=parameters, return_annotation=result)
    return f"def {name}{signature}: {function.__doc__!r}"


def home(name):
    """The outermost module that has one of the package's other names."""
    value = getattr(fl, name)
    if inspect.ismodule(value):
        return value.__name__.rpartition(".")[0]
    layer = value.__module__.split(".")[1]
    return f"fluidnb.{layer}" if hasattr(getattr(fl, layer), name) else value.__module__


def stub():
    lines = ["# Written by docs/generate_ops.py.", "# ruff: noqa", "# fmt: off"]
    lines += ["from collections.abc import Sequence", "from typing import Any"]
    for name in sorted({*dir(fl)} - {*fl.ops.PUBLIC, "__version__"}):
        lines.append(f"from {home(name)} import {name} as {name}")
    lines += ["__version__: str", *(declaration(*entry) for entry in fl.ops.PUBLIC.items())]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
    PAGE.write_text(page(), "utf-8")
