import numpy as np

import fluidnb as fl
from tests.ops.cases import run


def evaluate(function, *arrays, dtype=None):
    """What `function` returns for these arrays, as an array or a list of arrays."""
    feed = {f"x{i}": np.asarray(array, dtype) for i, array in enumerate(arrays)}
    with fl.Program() as program:
        result = function(*[fl.data(name, a.shape, a.dtype) for name, a in feed.items()])
    if isinstance(result, fl.Variable):
        return run(program, feed, [result])[0]
    return run(program, feed, result)


def value_and_gradients(function, *arrays, dtype="float64"):
    """The sum of what `function` returns, then that sum's gradient for each array."""

    def differentiated(*inputs):
        total = fl.sum(function(*inputs))
        return [total, *fl.gradients(total, inputs)]

    return evaluate(differentiated, *arrays, dtype=dtype)
