"""Random smooth programs with fan-out, broadcasting, views, loops and branches.

`random_program(seed)` needs nothing but NumPy. The same recipe is also run directly on arrays,
with Python's own loops and no graph, which gives an independent value for the loss.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import fluidnb as fl

WIDTH = 3
PARAMETERS = {"w": (WIDTH, WIDTH), "row": (WIDTH,), "column": (WIDTH, 1), "scalar": ()}


class RandomProgram(NamedTuple):
    program: fl.Program
    loss: fl.Variable
    feed: dict
    values: list  # the variables of block 0 that the recipe made, each (batch, WIDTH)
    recipe: list

    def reference(self):
        """The loss and `values`, computed on arrays from the parameters' current values."""
        leaves = {name: self.program.var(name).value for name in PARAMETERS} | self.feed
        with np.errstate(all="ignore"):
            return _evaluate(EAGER, SimpleNamespace(**leaves), self.recipe)


def random_program(seed, size=6, depth=2, dtype="float64"):
    """`size` statements in block 0, with loops and branches nested up to `depth`."""
    random = np.random.default_rng(seed)
    batch, time = random.integers(1, 4), random.integers(1, 4)
    lengths = random.integers(0, time + 1, batch)
    sequence = random.normal(size=(time, batch, WIDTH)).astype(dtype)
    padded = sequence.copy()
    padded[np.arange(time)[:, None] >= lengths] = np.nan
    feed = {
        "x": random.normal(size=(batch, WIDTH)).astype(dtype),
        "sequence": sequence,
        "padded": padded,
        "lengths": lengths,
        "dice": random.integers(0, 3, 4),
    }
    recipe = _recipe(random, size, depth, 2)
    with fl.Program(seed) as program:
        leaves = SimpleNamespace(
            x=fl.data("x", ("batch", WIDTH), dtype),
            sequence=fl.data("sequence", ("time", "batch", WIDTH), dtype),
            padded=fl.data("padded", ("time", "batch", WIDTH), dtype),
            lengths=fl.data("lengths", ("batch",), "int64"),
            dice=fl.data("dice", (4,), "int64"),
        )
        for name, shape in PARAMETERS.items():
            value = random.uniform(-0.9, 0.9, shape).astype(dtype)
            setattr(leaves, name, fl.parameter(name, value=value))
        loss, values = _evaluate(fl, leaves, recipe)
    return RandomProgram(program, loss, feed, values, recipe)


# Each takes (xp, leaves, a, b) and keeps the shape. No row reads another, as `lengths` needs.
OPS = {
    "tanh": lambda xp, p, a, b: xp.tanh(a),
    "sin": lambda xp, p, a, b: xp.sin(a),
    "bump": lambda xp, p, a, b: xp.exp(-a * a),
    "add": lambda xp, p, a, b: a + b,
    "subtract": lambda xp, p, a, b: a - b,
    "multiply": lambda xp, p, a, b: xp.tanh(a * b),
    "divide": lambda xp, p, a, b: a / (2 + b**2),
    "same": lambda xp, p, a, b: a,
    "times one": lambda xp, p, a, b: a * 1,
    "matmul": lambda xp, p, a, b: a @ p.w,
    "transposed": lambda xp, p, a, b: (p.w @ a.T).T,
    "bias": lambda xp, p, a, b: a + p.row,
    "scale": lambda xp, p, a, b: p.scalar * a,
    "outer": lambda xp, p, a, b: (a @ p.column) * p.row,
    "spread": lambda xp, p, a, b: xp.broadcast_to(xp.sin(p.row), a.shape),
    "zeros": lambda xp, p, a, b: xp.zeros_like(a),
    "centre": lambda xp, p, a, b: a - b.mean(axis=1, keepdims=True),
    "flip": lambda xp, p, a, b: a[:, ::-1],
    "flat": lambda xp, p, a, b: xp.tanh(a.reshape(-1)).reshape(a.shape),
    "rotate": lambda xp, p, a, b: xp.concatenate([a[:, 1:], b[:, :1]], axis=1),
    "split": lambda xp, p, a, b: xp.split(a, WIDTH, axis=1)[1] + b,
    "gather": lambda xp, p, a, b: a[:, [2, 0, 2]],
    "lookup": lambda xp, p, a, b: a + p.w[p.lengths % WIDTH],
    "where": lambda xp, p, a, b: xp.where(p.x > 0, a, b),
    "masked": lambda xp, p, a, b: a * xp.sum(xp.sin(p.row[p.dice[:WIDTH] > 0])),
}
NESTING = ("cond", "while", "recurrent", "padded")


def _recipe(random, size, depth, known):
    """Statements `(kind, operands, choices, *sub-recipes)`; each adds one value to those known."""
    recipe = []
    for count in range(known, known + size):
        nests = depth and random.random() < 0.35
        kind = str(random.choice(NESTING if nests else list(OPS)))
        operands = [max(count - random.geometric(0.5), 0), random.integers(count)]
        inner = {"cond": (0, 0), "while": (2,), "recurrent": (3,), "padded": (3,)}.get(kind, ())
        blocks = [_recipe(random, random.integers(1, 4), depth - 1, count + n) for n in inner]
        recipe.append((kind, [*map(int, operands)], random.integers(0, 12, 4).tolist(), *blocks))
    return recipe


def _evaluate(xp, p, recipe):
    values = _run(xp, p, recipe, [p.x, xp.sin(p.x @ p.w + p.row)], p.dice[0])
    loss = sum(xp.mean(xp.sin(value + 0.3)) for value in (values[1], *values[-3:]))
    return loss, values


def _run(xp, p, recipe, known, clock):
    """`clock` is an integer that changes from step to step, so that branches and trips do too."""
    values = list(known)
    for kind, operands, choices, *blocks in recipe:
        a, b = (values[i] for i in operands)
        if kind in OPS:
            values.append(OPS[kind](xp, p, a, b))
        else:
            nest = {"cond": _cond, "while": _while}.get(kind, _recurrent)
            values.append(nest(xp, p, kind, blocks, values, (a, b), choices, clock))
    return values


def _cond(xp, p, kind, blocks, values, operands, choices, clock):
    def branch(block):
        inner = _run(xp, p, block, values, clock)
        return inner[-1], inner[-1 - choices[1] % 3]

    taken = (clock + choices[0]) % 2 == 0
    results = xp.cond(taken, lambda: branch(blocks[0]), lambda: branch(blocks[1]))
    return results[0] if choices[2] % 2 else results[0] + results[1]


def _following(inner, choice):
    """Two next states: new values, the same one twice, or earlier ones such as the other state."""
    return inner[-1 - choice % 2], inner[-1 - choice % 4]


def _while(xp, p, kind, blocks, values, operands, choices, clock):
    def body(state):
        count, *states = state
        inner = _run(xp, p, blocks[0], values + states, clock + count)
        return count + 1, *_following(inner, choices[1])

    trips = (clock + p.dice[choices[0] % 4]) % 3
    _, a, b = xp.while_loop(lambda state: state[0] < trips, body, (0, *operands))
    return a if choices[2] % 2 else a + b


def _recurrent(xp, p, kind, blocks, values, operands, choices, clock):
    def step(inputs, states):
        x_t, ticks = inputs if kind == "recurrent" else (inputs, 0)
        inner = _run(xp, p, blocks[0], [*values, x_t, *states], clock + ticks)
        return inner[-1 - choices[0] % 3], _following(inner, choices[1])

    if kind == "recurrent":
        inputs, lengths = (p.sequence * operands[1], xp.arange(p.sequence.shape[0])), None
    else:
        inputs, lengths = p.padded, p.lengths
    outputs, (a, b) = xp.recurrent(step, inputs, operands, lengths, reverse=choices[3] % 2 == 1)
    return (a, a + b, outputs.mean(axis=0), outputs[-1] + b)[choices[2] % 4]


class _Eager:
    """NumPy, and the three control-flow functions as the Python loops that they stand for."""

    def __getattr__(self, name):
        return getattr(np, name)

    def cond(self, pred, if_true, if_false):
        return if_true() if pred else if_false()

    def while_loop(self, test, body, state):
        while test(state):
            state = body(state)
        return state

    def recurrent(self, step, inputs, states, lengths, reverse):
        slices = list(zip(*inputs, strict=True)) if isinstance(inputs, tuple) else inputs
        outputs = [None] * len(slices)
        for t in range(len(slices))[:: -1 if reverse else 1]:
            real = True if lengths is None else (t < lengths)[:, None]
            output, following = step(slices[t], states)
            outputs[t] = np.where(real, output, 0)
            states = [np.where(real, *pair) for pair in zip(following, states, strict=True)]
        return np.stack(outputs), states


EAGER = _Eager()
