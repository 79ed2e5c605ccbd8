"""What the core's tests share."""

import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import fluidnb as fl


def run(fetches, feed=None, **options):
    """One variable's value, or a list for a list."""
    if isinstance(fetches, fl.Variable):
        return run([fetches], feed, **options)[0]
    return fl.Executor().run(fetches[0].program, feed=feed, fetch_list=fetches, **options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def wiring(ops):
    """Each op as `type(inputs -> outputs)`."""
    return [f"{op.type}({_names(op.inputs)} -> {_names(op.outputs)})" for op in ops]


def _names(variables):
    return ", ".join(v.name for v in variables)


def backward_ops(program):
    return [op for op in program.blocks[0].ops if op.role == "backward"]


def snapshot(program):
    """Everything about a program that a user could see change."""
    stored = [v for v in program.variables.values() if v.kind in ("parameter", "state")]
    return (
        str(program),
        {name: (v.type, v.stop_gradient, v.label) for name, v in program.variables.items()},
        {v.name: v.value.tobytes() for v in stored},
        {stem: count for stem, count in program.counters.items() if count},
        (len(program.blocks), len(program.passes), program.runs, program.default_float),
        (program.current_block.idx, program.scope, program.role),
    )


@contextmanager
def refused(*fragments, leaving=None):
    """An `fl.Error` that holds these texts and a line of the tests, and changes nothing."""
    before = leaving and snapshot(leaving)
    with pytest.raises(fl.Error) as caught:
        yield caught
    for fragment in fragments:
        assert fragment in str(caught.value)
    assert Path(caught.value.source.file).parent == Path(__file__).parent
    assert before == (leaving and snapshot(leaving))


def assert_gradients(loss, feed=None, order=1, inputs=(), value=None):
    """Compare gradients with central differences along a random direction, up to an order.

    `inputs` are data to differentiate for, beside the parameters. `value()` computes the loss
    in some independent way.
    """
    random, feed = np.random.default_rng(order), dict(feed or {})
    value = value or (lambda: run(loss, feed, training=True))
    for data in inputs:
        data.stop_gradient = False
    fl.append_backward(loss)
    record = next((p for p in reversed(loss.program.passes) if p.loss is loss), None)
    leaves = [*loss.program.parameters, *inputs]
    found = {v: record.gradients[v] for v in leaves if record and v in record.gradients}
    analytic = dict(zip(found, run([*found.values()], feed), strict=True)) if found else {}
    directions = {}
    for leaf in leaves:
        start = np.asarray(feed[leaf.name]) if leaf.kind == "data" else leaf.value
        direction = directions[leaf] = random.normal(size=start.shape)
        ends = []
        for moved in (start + 1e-6 * direction, start - 1e-6 * direction, None):
            if leaf.kind == "data":
                feed[leaf.name] = start if moved is None else moved
            else:
                leaf.value = start if moved is None else moved
            ends += [] if moved is None else [value()]
        slope = np.sum(analytic.get(leaf, 0) * direction)
        numeric = (ends[0] - ends[1]) / 2e-6
        np.testing.assert_allclose(slope, numeric, 1e-6, 1e-7, equal_nan=False, err_msg=leaf.name)
    if order > 1 and found:
        weighted = sum(fl.sum(fl.sin(gradient + 0.5)) for gradient in found.values())
        assert_gradients(weighted, feed, order - 1, inputs)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
