"""Arithmetic with broadcasting. Rules leave the sum over broadcast axes to `append_backward`."""

import functools
import math
from numbers import Real
from typing import Any

from fluidnb import ops
from fluidnb.ops.functions import function
from fluidnb.ops.shapes import elementwise, numbers, require_number, variables
from fluidnb.ops.ufuncs import binary, unary
from fluidnb.program import Shape, ShapeError, Variable
from fluidnb.registry import composite, primitive

add = binary("add", "a + b")


@add.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    return dy, dy


subtract = binary("subtract", "a - b", numbers)


@subtract.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    return dy, -dy


multiply = binary("multiply", "a * b")


@multiply.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    return dy * b, dy * a


divide = binary("divide", "a / b", promote="to_float")


@divide.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    da = dy / b
    return da, -(da * y)


negative = unary("negative", "-x", numbers, promote="all")


@negative.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return -dy


floor_divide = binary("floor_divide", "a // b", numbers, differentiable=False)
remainder = binary("remainder", "a % b, with the sign of b", numbers)


@remainder.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    return dy, -dy * (a // b)


@composite("sum", promote="all")
def add_n(xp: Any, *terms: Any) -> Any:
    """The sum of several terms; `append_backward` adds up a variable's uses with it."""
    if not terms:
        raise ShapeError("add_n needs at least one term.")
    return functools.reduce(xp.add, terms)


@add_n.gradient
def _(dy: Any, y: Any, *terms: Any) -> Any:
    return [dy] * len(terms)


def _powers(a: Variable, b: Variable) -> Shape:
    if not b.is_float and b.kind == "constant" and (b.stored < 0).any():
        raise ShapeError(
            "An integer to a negative power is not an integer.", "Write the exponent as a float."
        )
    return numbers(a, b)


_power = binary("power", "a ** b", _powers)


@_power.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    # Where the base is 0 the formulas give 0 * inf, so a harmless base stands in.
    da = dy * b * ops.where((a == 0) & (b == 0), 1, a) ** (b - 1)
    return da, dy * y * ops.log(ops.where((a == 0) & (b >= 0), 1, a))


@composite(promote="to_float")
def pow(xp: Any, x: Any, factor: float = 1.0) -> Any:
    """x ** factor, for a fixed number"""
    require_number("factor", factor)
    if factor in (1, 2, 3, 4):
        return functools.reduce(xp.multiply, [x] * int(factor))
    if factor in (-1, -2):
        return pow(1 / x, -factor)
    return xp.sqrt(x) if factor == 0.5 else _power(x, factor)


@pow.gradient
def _(dy: Any, y: Any, x: Any, factor: float) -> Any:
    return dy * (factor * x ** (factor - 1)) if factor else ops.zeros_like(x)


@function
def power(a: Any, b: Any) -> Variable:
    """a ** b"""
    fixed = isinstance(b, Real) and isinstance(a, Variable) and a.is_float
    return pow(a, b) if fixed else _power(a, b)


def _shares(dy: Any, a_wins: Any, b_wins: Any) -> Any:
    dy = ops.where(a_wins | b_wins, dy, 0.5 * dy)
    return ops.where(~b_wins, dy, 0), ops.where(~a_wins, dy, 0)


maximum = binary("maximum", "The larger of a and b; a tie shares the gradient evenly.")


@maximum.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    return _shares(dy, a > b, a < b)


minimum = binary("minimum", "The smaller of a and b; a tie shares the gradient evenly.")


@minimum.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    return _shares(dy, a < b, a > b)


@primitive(elementwise, promote="all", elementwise=True)
def _clip(xp: Any, x: Any, low: Any, high: Any, out: Any = None) -> Any:
    """x, limited to the range from low to high; at a bound, x gets the gradient."""
    return x.clip(low, high, out=out)


@_clip.gradient
def _(dy: Any, y: Any, x: Any, low: Any, high: Any) -> Any:
    chosen = (x >= low) & (x <= high), (x < low) & (low <= high), (x > high) | (high < low)
    return [ops.where(mask, dy, 0) for mask in chosen]


@function
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """x, limited to the range from a_min to a_max, which may also be called min and max.

    A bound may be a variable, or None for no bound.
    """
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        raise ShapeError("clip needs a lower bound, an upper bound, or both.")
    x = variables("clip", x, *[v for v in (low, high) if isinstance(v, Variable)])[0]
    if not x.is_float and (low is None or high is None):
        return minimum(x, high) if low is None else maximum(x, low)
    return _clip(x, -math.inf if low is None else low, math.inf if high is None else high)
