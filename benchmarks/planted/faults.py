"""The mistakes, each as a change to a right rule: `fault(xp, right, dy, inputs)`."""

import numpy as np


def _each(change):
    return lambda xp, right, dy, inputs: [
        change(xp, g, x) for g, x in zip(right(dy), inputs, strict=True)
    ]


def _first(change):
    def fault(xp, right, dy, inputs):
        first, *others = right(dy)
        return [change(xp, first, inputs[0]), *others]

    return fault


def _first_column(xp, g, x):
    return xp.concatenate([1.5 * g[..., :1], g[..., 1:]], -1)


REPEATS = np.array([2, 0, 2, 2])  # the rows that `gather` reads
_LAST_USES = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]])

FAULTS = {
    "sign": _each(lambda xp, g, x: -g),
    "factor": _first(lambda xp, g, x: 2 * g),
    "1%": _first(lambda xp, g, x: 1.01 * g),
    "transposed": _first(lambda xp, g, x: g.T),
    "mean_for_sum": _first(lambda xp, g, x: g / x.shape[-1]),
    "upstream_ignored": lambda xp, right, dy, inputs: list(right(xp.ones_like(dy))),
    "not_accumulated": lambda xp, right, dy, inputs: [xp.constant(_LAST_USES, dy.dtype) @ dy],
    "swapped": lambda xp, right, dy, inputs: list(right(dy))[::-1],
    "region": _first(lambda xp, g, x: xp.where(x < 0, -g, g)),
    "elements": _first(_first_column),
}
