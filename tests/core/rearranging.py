"""Random chains of views, indexing, joins and reductions, for the code generators."""

import numpy as np

import fluidnb as fl
from fluidnb.program.dims import evaluate
from tests.core.agreement import normal, with_gradients


def _moves(random, x, sizes):
    """Ways to go on from x, which has at least one axis."""
    shape = evaluate(x.shape, sizes)
    axis = int(random.integers(x.ndim))
    size, before = shape[axis], (slice(None),) * axis
    ids = random.integers(-size, size, random.integers(1, 4, random.integers(1, 3)))
    start, step = int(random.integers(size)), int(random.choice([1, 2, 3, -1, -2]))
    order, keep = random.permutation(x.ndim).tolist(), bool(random.integers(2))
    weight = normal(shape[-1], int(random.choice([1, 5, 16, 64])), dtype="float64")
    return [
        lambda: fl.tanh(x) * x,
        lambda: x.transpose(order),
        lambda: x[(*before, slice(start, None, step))],
        lambda: x[(*before, start - size * keep, None)],
        lambda: x[(*before, ids)],
        lambda: x[ids % shape[0], ..., ids % shape[-1]] if x.ndim > 1 else x[None],
        lambda: x.reshape(*x.shape[:axis], -1),
        lambda: fl.concatenate([x, 2 * fl.flip(x, axis), x[(*before, slice(1))]], axis),
        lambda: fl.stack([x, x * x], axis),
        lambda: fl.pad(x, [(int(i == axis), 2 * keep) for i in range(x.ndim)]),
        lambda: x - x.mean(axis, keepdims=True),
        lambda: x.sum(order[: 1 + keep], keepdims=x.ndim < 3),
        lambda: fl.sin(x).max(axis, keepdims=True) + x,
        lambda: fl.softmax(x, axis),
        lambda: fl.broadcast_to(x, (2, *x.shape)),
        lambda: x @ weight / 4 if isinstance(x.shape[-1], int) else fl.relu(x),
        lambda: x @ x.mT / 9 if x.ndim > 1 else x[:, None] @ x[None],
        lambda: fl.where(x > 0.1, x, fl.flip(x)),
        lambda: _loop(random, x, sizes) if x.ndim > 1 else x,
    ]


def _chain(random, x, sizes, length):
    for _ in range(length):
        moves = _moves(random, x, sizes)
        y = moves[random.integers(len(moves))]()
        x = y if y.ndim <= 5 and np.prod(evaluate(y.shape, sizes)) < 20_000 else x
    return x


def _loop(random, x, sizes):
    def step(x_t, states):
        h, other = states
        mixed = x_t + h
        inner = _chain(random, mixed, sizes, 2)
        following = fl.tanh(mixed + inner.mean()) if random.integers(2) else fl.tanh(mixed * other)
        return inner if random.integers(2) else h, (following, h)

    outputs, (last, _) = fl.recurrent(
        step, x, (x[0], fl.ones_like(x[0])), reverse=random.random() < 0.5
    )
    return outputs + last.mean()


def rearrangement(seed):
    """A program, its fetches, a feed, and a feed of other sizes that it may refuse."""
    random = np.random.default_rng(seed)
    shape = [int(n) for n in random.choice([1, 2, 3, 7, 16, 19], random.integers(1, 5))]
    sizes = {f"n{i}": n for i, n in enumerate(shape) if random.integers(2)}
    with fl.Program() as program:
        x = fl.data(
            "x", [f"n{i}" if f"n{i}" in sizes else n for i, n in enumerate(shape)], "float64"
        )
        y = _chain(random, x * fl.parameter("w", value=np.float64(0.7)), sizes, 6)
        loss = fl.sum(fl.sin(y))
    fetches = [y, *with_gradients(loss), *fl.gradients(loss, [x])]
    other = {
        "x": normal(*(n + (f"n{i}" in sizes) * (seed % 3 * 2 - 1) for i, n in enumerate(shape)))
    }
    return program, fetches, {"x": normal(*shape, dtype="float64")}, other
