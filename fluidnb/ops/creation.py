"""Ops that make arrays from nothing. Those given no dtype adopt that of the floats they meet."""

from typing import Any

from fluidnb.ops.shapes import require_count, require_integers, require_number, variables
from fluidnb.program import DType, Shape, ShapeError, Size, Type, Variable, atomic
from fluidnb.program.dims import as_shape, as_size, smaller
from fluidnb.program.program import open_program
from fluidnb.program.types import INT64, as_dtype
from fluidnb.registry import composite, primitive
from fluidnb.registry.operands import as_variable


@atomic
def constant(value: Any, dtype: Any = None) -> Variable:
    """A fixed array as a variable. Ops also take arrays and numbers directly."""
    program = open_program("fl.constant")
    variable = as_variable(value, program, None if dtype is None else as_dtype(dtype))
    if dtype is not None:
        variable.weak = False
    return variable


@composite()
def fill_constant(xp: Any, *, shape: Shape, value: float, dtype: DType) -> Any:
    """An array filled with one number; it seeds a backward pass with 1."""
    return xp.broadcast_to(constant(value, dtype), shape)


@composite()
def fill_zeros_like(xp: Any, *, shape: Shape, dtype: DType) -> Any:
    """Zeros for the gradient of an output that does not reach the loss."""
    return fill_constant(shape, 0, dtype)


@atomic
def full(shape: Any, fill_value: float, dtype: Any = None) -> Variable:
    """An array filled with one number."""
    program = open_program("fl.zeros, fl.ones or fl.full")
    if fill_value == fill_value:  # NaN is a fine filling
        require_number("fill_value", int(fill_value) if type(fill_value) is bool else fill_value)
    chosen = program.default_float if dtype is None else as_dtype(dtype)
    variable: Variable = fill_constant(as_shape(shape), fill_value, chosen)
    variable.weak = dtype is None
    return variable


def zeros(shape: Any, dtype: Any = None) -> Variable:
    """An array of zeros. Its shape may hold names, such as "batch"."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Variable:
    """An array of ones."""
    return full(shape, 1, dtype)


@atomic
def full_like(x: Any, fill_value: float, dtype: Any = None) -> Variable:
    """An array of x's shape and dtype, filled with one number. It does not need x's value."""
    (x,) = variables("full_like", x)
    with x.program:
        variable = full(x.shape, fill_value, x.dtype if dtype is None else dtype)
    variable.weak = x.weak and dtype is None
    return variable


def zeros_like(x: Any, dtype: Any = None) -> Variable:
    """Zeros of x's shape and dtype."""
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Variable:
    """Ones of x's shape and dtype."""
    return full_like(x, 1, dtype)


@primitive(lambda size: Type((), INT64))
def size_value(xp: Any, *, size: int) -> Any:
    """A run-time size as a scalar; a named size becomes this when it meets a variable."""
    return xp.asarray(size, INT64)


@primitive(lambda length: Type((length,), INT64))
def iota(xp: Any, *, length: int) -> Any:
    """0, 1, and so on up to length - 1"""
    return xp.arange(length, dtype=INT64)


@atomic
def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = None) -> Variable:
    """Evenly spaced whole numbers. The ends may be named sizes."""
    first, end = (0, as_size(start)) if stop is None else (as_size(start), as_size(stop))
    if step == 0 or not isinstance(as_size(step), int):
        raise ShapeError(f"arange's step is a whole number other than 0, but got {step!r}.")
    span: Size = end - first if step > 0 else first - end
    values: Variable = iota((span - smaller(span, 0) + abs(step) - 1) // abs(step))
    if (first, step) != (0, 1):
        values = values * step + first
    return values if dtype is None else values.astype(dtype)


@atomic
def eye(n: Any, dtype: Any = None) -> Variable:
    """The identity matrix."""
    return one_hot(arange(n), n, dtype)


@composite()
def _one_hot(xp: Any, labels: Any, *, classes: Size, dtype: DType) -> Any:
    """1 at each label's place on a new last axis, 0 elsewhere"""
    require_integers(labels, "one_hot's labels")
    return xp.cast(xp.check_range(labels, classes)[..., None] == arange(classes), dtype)


@atomic
def one_hot(labels: Any, classes: Any, dtype: Any = None) -> Variable:
    """1 at each label's place on a new last axis of size `classes`, 0 elsewhere."""
    (labels,) = variables("one_hot", labels)
    size = as_size(classes) if isinstance(classes, str) else require_count("classes", classes, 0)
    chosen = labels.program.default_float if dtype is None else as_dtype(dtype)
    variable: Variable = _one_hot(labels, size, chosen)
    variable.weak = dtype is None
    return variable
