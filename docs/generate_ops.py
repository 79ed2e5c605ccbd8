"""Rewrites the tables of ops.md from the registry: `python docs/generate_ops.py`."""

import ast
import inspect
import textwrap
from pathlib import Path

import fluidnb as fl

PAGE = Path(__file__).with_name("ops.md")
MARK = "<!-- The rest of this page is written by docs/generate_ops.py. -->"
FAMILIES = {
    "arithmetic": "Arithmetic",
    "elementary": "Elementary functions",
    "activations": "Activations",
    "logic": "Comparison, logic and conversion",
    "reductions": "Reductions",
    "sorting": "Sorting",
    "linalg": "Products",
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
    exported = {value: name for name, value in vars(fl).items() if callable(value)}
    families = {family: {} for family in FAMILIES}
    for node in ast.parse(inspect.getsource(fl.ops)).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fluidnb.ops."):
            for function in (getattr(fl.ops, alias.name) for alias in node.names):
                if function in exported:
                    families[node.module.rpartition(".")[2]][exported[function]] = function
    return families


def call(name, function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    # An op's attributes can be passed by position too.
    text = str(inspect.Signature(parameters))
    return name + (text.replace("*, ", "") if isinstance(function, fl.registry.OpDef) else text)


def description(function):
    text = " ".join(function.__doc__.split()).rstrip(".")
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
    for family, functions in families.items():
        yield f"\n## {FAMILIES[family]}\n\n| Op | Result |\n|---|---|"
        for name, function in sorted(functions.items()):
            yield f"| `{call(name, function)}` | {description(function)} |"
    yield "\n## Primitives\n\nOnly these ops have kernels. The others are composed of ops.\n"
    primitives = sorted(name for name, op in fl.registry.builtin_ops.items() if op.primitive)
    yield textwrap.fill(", ".join(f"`{name}`" for name in primitives), 100)


def page():
    return "\n".join([PAGE.read_text("utf-8").partition(MARK)[0] + MARK, *tables(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
