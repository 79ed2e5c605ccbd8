"""One fault in one built-in op of a book model or of a random program."""

import dataclasses
import inspect

import numpy as np

import fluidnb as fl
from benchmarks.book import MODELS
from benchmarks.planted.faults import FAULTS
from fluidnb.executor.plan import needed_ops
from tests.core.random_programs import random_program

_KINDS = ("sign", "factor", "1%", "upstream_ignored", "region", "elements")


def build(seed):
    """(loss, feed), scaled by 1e-8 to 1e8."""
    random = np.random.default_rng(seed)
    dtype = str(random.choice(["float32", "float64"]))
    if seed % 2:
        model = random_program(seed, dtype=dtype)
    else:
        model = list(MODELS.values())[seed // 2 % len(MODELS)](
            random.choice(["tiny", "small"]), dtype, seed
        )
    return model.loss * 10.0 ** random.integers(-8, 9), model.feed


def plant(loss, seed):
    """Spoil the rule of one op, in place. Gives the op and the kind of fault."""
    random = np.random.default_rng(seed)
    top = needed_ops(loss.program, [loss])
    ops = [*top, *(op for outer in top for block in outer.blocks for op in block.walk())]
    ops = [
        op
        for op in ops
        if op.definition.rule
        and len(op.outputs) == 1
        and op.inputs[0].is_float
        and op.inputs[0].ndim
    ]
    op, kind = ops[random.integers(len(ops))], _KINDS[seed // 2 % len(_KINDS)]
    original = op.definition
    asked = inspect.signature(original.rule).parameters

    def rule(dy, y, *inputs, **attrs):
        def right(dy):
            found = original.rule(
                dy, y, *inputs, **{n: attrs[n] for n in attrs if n in asked or "attrs" in asked}
            )
            return found if isinstance(found, tuple | list) else [found]

        given = [i for i, g in enumerate(right(dy)) if g is not None]
        spoilt = FAULTS[kind](
            fl, lambda dy: [right(dy)[i] for i in given], dy, [inputs[i] for i in given]
        )
        return [dict(zip(given, spoilt, strict=True)).get(i) for i in range(len(inputs))]

    op.definition = dataclasses.replace(original, rule=rule, registered=False)
    return op, kind
