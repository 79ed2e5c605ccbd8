"""Seeded random arrays for probing, cut from one table because drawing them would cost more."""

import functools
import math

import numpy as np

from fluidnb.program import Array

_PERIOD = 65537  # a prime, so that no stride of an array lines up with it


@functools.cache
def _table() -> Array:
    random = np.random.default_rng(0)
    table = np.tile(random.uniform(0.5, 1.5, _PERIOD) * random.choice([-1, 1], _PERIOD), 2)
    table.flags.writeable = False
    return table


def noise(shape: tuple[int, ...], seed: int) -> Array:
    """Entries of random sign and size 0.5 to 1.5: none is small enough to hide its element."""
    start, size = seed * 7919 % _PERIOD, math.prod(shape)
    if size <= _PERIOD:
        return _table()[start : start + size].reshape(shape)
    return np.tile(_table()[start : start + _PERIOD], size // _PERIOD + 1)[:size].reshape(shape)


def norm(array: Array) -> float:
    """The Euclidean norm, safe from overflow and underflow in the squares."""
    flat = array.ravel("K")
    total = float(flat @ flat) if flat.dtype.char in "fd" else math.inf
    if 1e-30 < total < 1e30:
        return math.sqrt(total)
    flat = np.abs(flat, dtype=np.float64)
    peak = float(flat.max(initial=0))
    return peak * math.sqrt(np.square(flat / peak).sum()) if 0 < peak < math.inf else peak


def typical_size(array: Array) -> float:
    """The root mean square of the elements; 1 if they are all 0."""
    return float(norm(array) / math.sqrt(max(array.size, 1)) or 1)
