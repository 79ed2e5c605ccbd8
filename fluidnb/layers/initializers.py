"""First values for parameters: `initializer(random, shape)` returns an array.

`random` is seeded by the program's seed and the parameter's name. A matrix is (inputs, outputs),
and a filter is (out channels, in channels, height, width).
"""

import math

import numpy as np

from fluidnb.ops.shapes import require_number
from fluidnb.program import Array, ShapeError
from fluidnb.program.declare import Initializer, glorot_uniform

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "normal",
    "ones",
    "orthogonal",
    "uniform",
    "zeros",
]


def __dir__() -> list[str]:
    return __all__


def constant(value: float) -> Initializer:
    """Every element the same value."""
    require_number("value", value)
    return lambda random, shape: np.full(shape, value, float)


def zeros(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Every element 0."""
    return np.zeros(shape)


def ones(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Every element 1."""
    return np.ones(shape)


def uniform(low: float = -1.0, high: float = 1.0) -> Initializer:
    """Values spread evenly from low to high."""
    require_number("low", low)
    require_number("high", high, low)
    return lambda random, shape: random.uniform(low, high, shape)


def normal(std: float = 1.0, mean: float = 0.0) -> Initializer:
    """Normally distributed values, with this std and mean."""
    require_number("std", std, 0)
    require_number("mean", mean)
    return lambda random, shape: random.normal(mean, std, shape)


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many inputs reach one output, and how many outputs one input reaches."""
    first, second = (max(size, 1) for size in (*shape, 1, 1)[:2])
    window = max(math.prod(shape[2:]), 1)
    return (second * window, first * window) if len(shape) > 2 else (first, second)


def glorot_normal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Normal values that keep the variance of both values and gradients."""
    return random.normal(0, math.sqrt(2 / sum(_fans(shape))), shape)


def he_uniform(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Uniform values that keep the variance through a ReLU."""
    limit = math.sqrt(6 / _fans(shape)[0])
    return random.uniform(-limit, limit, shape)


def he_normal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Normal values that keep the variance through a ReLU."""
    return random.normal(0, math.sqrt(2 / _fans(shape)[0]), shape)


def orthogonal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """A random matrix whose rows, or columns if they are fewer, are orthonormal."""
    if len(shape) < 2:
        raise ShapeError(f"An orthogonal parameter has two or more axes, but got shape {shape}.")
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(random.normal(size=(max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # so that no direction is favoured
    return np.reshape(q if rows >= columns else q.T, shape)
