"""Ops that make arrays from nothing. Those given no dtype adopt that of the floats they meet."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from fluidnb import ops
from fluidnb.ops.functions import function
from fluidnb.ops.shapes import (
    require_count,
    require_flag,
    require_integers,
    require_number,
    require_size,
    variables,
)
from fluidnb.program import DType, Shape, ShapeError, Size, Type, Variable
from fluidnb.program.dims import as_shape, as_size, smaller
from fluidnb.program.program import open_program, program_of
from fluidnb.program.types import INT64, as_dtype
from fluidnb.registry import composite, primitive
from fluidnb.registry.operands import as_variable


@function
def constant(value: Any, dtype: Any = None) -> Variable:
    """A fixed value as a variable. Ops also take arrays and numbers directly."""
    program = program_of([value], "fl.constant")
    variable = as_variable(value, program, None if dtype is None else as_dtype(dtype))
    if dtype is not None and variable is not value:
        variable.weak = False
    return variable


@composite(public=False)
def fill_constant(xp: Any, *, shape: Shape, value: float, dtype: DType) -> Any:
    """An array filled with one number; it seeds a backward pass with 1."""
    return xp.broadcast_to(constant(value, dtype), shape)


@composite(public=False)
def fill_zeros_like(xp: Any, *, shape: Shape, dtype: DType) -> Any:
    """Zeros for the gradient of an output that does not reach the loss."""
    return fill_constant(shape, 0, dtype)


@function
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Variable:
    """An array filled with fill_value: one number, or an array to repeat."""
    if not isinstance(fill_value, Real):
        return ops.broadcast_to(constant(fill_value, dtype), shape)
    program = open_program("fl.zeros, fl.ones or fl.full")
    chosen = program.default_float if dtype is None else as_dtype(dtype)
    variable = fill_constant(as_shape(shape), fill_value, chosen)
    variable.weak = dtype is None
    return variable


@function
def zeros(shape: Any, dtype: Any = None) -> Variable:
    """An array of zeros. Its shape may hold names, such as "batch"."""
    return full(shape, 0, dtype)


@function
def ones(shape: Any, dtype: Any = None) -> Variable:
    """An array of ones."""
    return full(shape, 1, dtype)


@function
def full_like(x: Any, fill_value: float, dtype: Any = None) -> Variable:
    """An array of x's shape and dtype, filled with fill_value. It does not need x's value."""
    (x,) = variables("full_like", x)
    with x.program:
        variable = full(x.shape, fill_value, x.dtype if dtype is None else dtype)
    variable.weak = x.weak and dtype is None
    return variable


@function
def zeros_like(x: Any, dtype: Any = None) -> Variable:
    """Zeros of x's shape and dtype."""
    return full_like(x, 0, dtype)


@function
def ones_like(x: Any, dtype: Any = None) -> Variable:
    """Ones of x's shape and dtype."""
    return full_like(x, 1, dtype)


@primitive(lambda size: Type((), INT64), public=False)
def size_value(xp: Any, *, size: int) -> Any:
    """A run-time size as a scalar; a named size becomes this when it meets a variable."""
    return xp.asarray(size, INT64)


@primitive(lambda length: Type((length,), INT64), public=False)
def iota(xp: Any, *, length: int) -> Any:
    """0, 1, and so on up to length - 1"""
    return xp.arange(length, dtype=INT64)


@function
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Variable:
    """Numbers from start, a step apart, up to but not including stop.

    Alone, `start` is the stop. Whole ends may be named sizes.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    require_number("step", step)
    if step == 0:
        raise ShapeError("arange's step cannot be 0.")
    if not all(isinstance(number, str | Integral) for number in (start, stop, step)):
        return constant(np.arange(*_finite(start=start, stop=stop, step=step)), dtype)
    first, end = as_size(start), as_size(stop)
    span: Size = end - first if step > 0 else first - end
    values = iota((span - smaller(span, 0) + abs(step) - 1) // abs(step))
    if (first, step) != (0, 1):
        values = values * step + first
    return values if dtype is None else values.astype(dtype)


def _finite(**numbers: Any) -> list[float]:
    for name, number in numbers.items():
        require_number(name, number, -1e300, 1e300)
    return [*numbers.values()]


@function
def linspace(
    start: float, stop: float, num: int = 50, endpoint: bool = True, *, dtype: Any = None
) -> Variable:
    """num evenly spaced numbers from start to stop, which is left out unless endpoint."""
    start, stop = _finite(start=start, stop=stop)
    count, closed = require_count("num", num, 0), require_flag("endpoint", endpoint)
    return constant(np.linspace(start, stop, count, closed), dtype)


@function
def eye(N: Any, M: Any = None, k: int = 0, dtype: Any = None) -> Variable:
    """N rows of M columns, or of N, with ones on the k-th diagonal and zeros elsewhere."""
    rows, columns = require_size("N", N), require_size("M", N if M is None else M)
    program = open_program("fl.eye")
    places: Variable = iota(columns) - iota(rows)[:, None] == require_count("k", k, -np.inf)
    variable = places.astype(program.default_float if dtype is None else dtype)
    variable.weak = dtype is None
    return variable


@composite()
def _one_hot(xp: Any, labels: Any, *, classes: Size, dtype: DType) -> Any:
    """1 at each label's place on a new last axis, 0 elsewhere"""
    require_integers(labels, "one_hot's labels")
    return xp.cast(xp.check_range(labels, classes)[..., None] == iota(classes), dtype)


@function
def one_hot(labels: Any, classes: Any, dtype: Any = None) -> Variable:
    """1 at each of the integer `labels` on a new last axis of size `classes`, 0 elsewhere."""
    (labels,) = variables("one_hot", labels)
    chosen = labels.program.default_float if dtype is None else as_dtype(dtype)
    variable = _one_hot(labels, require_size("classes", classes), chosen)
    variable.weak = dtype is None
    return variable
