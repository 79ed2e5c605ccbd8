"""Random models of 10 to 30 ops on (4, 4) arrays, that any of the three frameworks can run."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import fluidnb as fl
from benchmarks.planted.faults import FAULTS, REPEATS

SIZE, STEPS = 4, 5


def _softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, 1)[:, None])
    return weights / weights.sum(1)[:, None]


# name: (inputs, function). Each takes and gives (4, 4) arrays, but for the two reductions.
OPS = {
    "tanh": (1, lambda xp, x: xp.tanh(x)),
    "sin": (1, lambda xp, x: xp.sin(x)),
    "bump": (1, lambda xp, x: xp.exp(-x * x)),
    "relu": (1, lambda xp, x: xp.where(x > 0, x, 0 * x)),
    "abs": (1, lambda xp, x: xp.abs(x)),
    "softmax": (1, _softmax),
    "gather": (1, lambda xp, x: x[REPEATS]),
    "row_sum": (1, lambda xp, x: x.sum(1)),
    "row_max": (1, lambda xp, x: xp.amax(x, 1)),
    "subtract": (2, lambda xp, a, b: a - b),
    "multiply": (2, lambda xp, a, b: a * b),
    "ratio": (2, lambda xp, a, b: a / (1 + b * b)),
    "maximum": (2, lambda xp, a, b: xp.maximum(a, b)),
    "matmul": (2, lambda xp, a, b: a @ b),
}
_SMOOTH = [name for name in OPS if name not in ("relu", "abs", "row_max", "maximum")]
_FITS = {
    "mean_for_sum": ["row_sum"],
    "not_accumulated": ["gather"],
    "swapped": [name for name, (count, _) in OPS.items() if count == 2],
}
HAZARDS = ("plain", "kinks", "ties", "dropout", "saturation", "offset")


class Chain(NamedTuple):
    steps: list  # (op, operand, operand)
    weights: list
    data: np.ndarray
    scale: float
    hazard: str
    looped: bool
    fault: str | None
    place: int  # of the op that is the user's own, and has the fault if there is one


def draw(seed, faulty):
    random = np.random.default_rng([seed, faulty])
    fault = list(FAULTS)[seed % len(FAULTS)] if faulty else None
    hazard = HAZARDS[seed // len(FAULTS) % len(HAZARDS) if faulty else seed % len(HAZARDS)]
    names = list(OPS) if hazard in ("kinks", "ties") else _SMOOTH
    kinds = [str(random.choice(names)) for _ in range(random.integers(10, 31))]
    kinds[0] = {"kinks": "relu", "ties": "row_max", "saturation": "tanh"}.get(hazard, kinds[0])
    place = int(random.integers(1, len(kinds)))
    kinds[place] = str(random.choice(_FITS.get(fault, list(OPS))))
    steps = [(kind, i + 3, int(random.integers(i + 3))) for i, kind in enumerate(kinds)]
    dtype = random.choice(["float32", "float64"])
    weights = [random.normal(0, 0.7, (SIZE, SIZE)).astype(dtype) for _ in range(3)]
    data = random.normal(size=(STEPS, SIZE, SIZE)).astype(dtype)
    if hazard == "kinks":
        weights[0][random.random((SIZE, SIZE)) < 0.5] = 0
    if hazard == "ties":
        weights[0][:, :2] = 3
        data[:, :, :2] = 1
    data *= 30 if hazard == "saturation" else 1
    scale = 10.0 ** random.integers(-8, 9)
    return Chain(steps, weights, data, scale, hazard, bool(random.integers(2)), fault, place)


def loss_of(chain, xp, weights, data, own_op):
    """`xp` also has `dropout`, `constant` and `scan`; `own_op` stands in for one op."""

    def step(x, h):
        values = [weights[1], weights[2], h, x * weights[0]]
        for place, (kind, *operands) in enumerate(chain.steps):
            count, function = OPS[kind]
            inputs = [values[i] for i in operands[:count]]
            y = own_op(*inputs) if place == chain.place else function(xp, *inputs)
            y = y if y.ndim == 2 else y[:, None] * weights[1]
            y = xp.dropout(y, 0.3) if chain.hazard == "dropout" and place % 8 == 2 else y
            # Keep values of ordinary size, and each op on a live path.
            values.append(xp.sin(y + values[place + 2]) if place % 3 == 2 else y)
        return xp.tanh(values[-1] + h)

    h = xp.scan(step, data, weights[2]) if chain.looped else step(data[0], weights[2])
    loss = xp.sin(h + weights[1]).sum() * chain.scale
    return loss + 1e8 * chain.scale if chain.hazard == "offset" else loss


def namespace(module, **extras):
    names = ("tanh", "sin", "exp", "where", "abs", "amax", "maximum", "concatenate", "ones_like")
    return SimpleNamespace(**{name: getattr(module, name) for name in names} | extras)


def _scan(step, data, h):
    return fl.recurrent(lambda x, h: (None, step(x, h)), data, h)[1]


def in_fluidnb(chain, fault):
    """(loss, feed, the user's op), with the chain's own op defined by `@fl.op`."""
    xp = namespace(fl.ops, dropout=fl.dropout, constant=fl.constant, scan=_scan)
    _, function = OPS[chain.steps[chain.place][0]]
    own = fl.op(lambda xp, *inputs: function(xp, *inputs))

    @own.gradient
    def _(dy, y, *inputs):
        def right(dy):
            return fl.gradients(fl.sum(function(xp, *inputs) * dy), inputs)

        return FAULTS[fault](xp, right, dy, inputs) if fault else right(dy)

    with fl.Program() as program:
        weights = [fl.parameter(f"w{i}", value=w) for i, w in enumerate(chain.weights)]
        loss = loss_of(chain, xp, weights, fl.data("x", chain.data.shape, chain.data.dtype), own)
    (op,) = (op for op in program.blocks[0].walk() if op.definition is own)
    return loss, {"x": chain.data}, op
