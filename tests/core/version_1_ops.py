"""The program in tests/data/version-1-ops.fluidnb: every op, with its feed and results as states.

It pins what `version_1` does not: the name, attributes and meaning of each built-in op, and the
rarer fields of the schema. Once a release has shipped the file, never write it again.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np

import fluidnb as fl
from fluidnb.registry import builtin_ops
from tests.ops.cases import NAMES, draw, run
from tests.ops.table import ROWS

PATH = Path(__file__).parents[1] / "data" / "version-1-ops.fluidnb"


def define_scaled():
    @fl.op(shape=lambda x, **attrs: x.shape)
    def scaled(xp, x, *, by, extras):
        return x * by

    @scaled.gradient
    def _(dy, y, x, by, extras):
        return dy * by

    return scaled


def rare_fields():
    w = fl.parameter("w", value=np.array([0.5, -1.5]))
    extras = {"key": (..., 2**64 - 1, "text"), "kind": np.float16, "array": np.array([1j])}
    total = fl.exp(define_scaled()(w, by=0.25, extras=extras)).sum()
    with fl.override_gradient("exp", lambda dy, y, x: dy * x):
        (first,) = fl.gradients(total, [w])
    return [first, *fl.gradients(first.sum(), [w])]


def build(rows):
    """In the open program: the rows' results and gradients, and their feed."""
    results, feed = [], {}
    for number, row in enumerate(rows):
        inputs = {}
        for name, array in draw(row).items():
            axes = [a if a.isalpha() else int(a) for a in row.inputs[name].axes.split()]
            inputs[name] = fl.data(f"{name}{number}", axes, array.dtype)
            inputs[name].stop_gradient = False
            feed[inputs[name].name] = array
        with fl.name_scope(f"row{number}"):
            result = eval(row.ours, NAMES | inputs)
        results += result if isinstance(result, tuple | list) else [result]
    total = fl.add_n(*(fl.sin(v).sum() for v in results))
    with suppress(fl.GradientError):  # no row has a gradient
        fl.append_backward(total)
    passes = [record for record in total.program.passes if record.loss is total]
    return results + [g for p in passes for v, g in p.gradients.items() if v.name in feed], feed


def types_in(block):
    found = {op.type for op in block.walk()}
    return found.union(*(types_in(op.body.block) for op in block.walk() if op.body))


def write():
    """Of the table's rows, those that bring in another op."""
    seen, rows = set(), []
    for row in ROWS:
        with fl.Program() as trial:
            build([row])
        if (types := types_in(trial.blocks[0]) & builtin_ops.keys()) - seen:
            seen |= types
            rows.append(row)
    with fl.Program(seed=2) as program:
        rare = rare_fields()
        results, feed = build(rows)
        results += rare
        values = run(program, feed, results, training=True)
        program.runs = 0
        expected = {v.name: value for v, value in zip(results, values, strict=True)}
        for folder, arrays in (("feed", feed), ("result", expected)):
            for name, array in arrays.items():
                fl.state(f"{folder}/{name}", array, dtype=array.dtype)
    fl.save(program, PATH)


def stored(program, folder):
    names = [name for name in program.variables if name.startswith(f"{folder}/")]
    return {name.removeprefix(f"{folder}/"): program.var(name).value for name in names}
