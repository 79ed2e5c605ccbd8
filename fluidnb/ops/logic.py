"""Comparisons, logic, selection and conversion."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from fluidnb import ops
from fluidnb.ops.functions import function
from fluidnb.ops.shapes import comparison, elementwise, require_number, variables
from fluidnb.ops.ufuncs import binary, unary
from fluidnb.program import Dim, DType, Shape, ShapeError, Type, Variable
from fluidnb.program.types import BOOL, as_dtype
from fluidnb.registry import composite, primitive

# From this many elements on, choosing by integer arithmetic on the bits beats NumPy's `where`,
# which branches on each element.
_BRANCHLESS = 1024

equal = binary("equal", "a == b", comparison)
not_equal = binary("not_equal", "a != b", comparison)
less = binary("less", "a < b", comparison)
less_equal = binary("less_equal", "a <= b", comparison)
greater = binary("greater", "a > b", comparison)
greater_equal = binary("greater_equal", "a >= b", comparison)

logical_and = binary("logical_and", "Whether both are true", comparison)
logical_or = binary("logical_or", "Whether either is true", comparison)
logical_xor = binary("logical_xor", "Whether exactly one is true", comparison)
logical_not = unary("logical_not", "Whether x is false", comparison, promote="all")


def _bits(*inputs: Variable) -> Shape:
    if inputs[0].is_float:
        raise ShapeError(
            f"`&`, `|`, `^` and `~` take booleans or integers, but got {inputs[0].dtype}.",
            "Put each comparison in brackets: `(x > 0) & (x < 1)`.",
        )
    return elementwise(*inputs)


bitwise_and = binary("bitwise_and", "a & b", _bits)
bitwise_or = binary("bitwise_or", "a | b", _bits)
bitwise_xor = binary("bitwise_xor", "a ^ b", _bits)
invert = unary("invert", "~x", _bits, promote="all")


@composite(promote="to_float")
def isnan(xp: Any, x: Any) -> Any:
    """Whether x is NaN"""
    return xp.not_equal(x, x)


@composite(promote="to_float")
def isinf(xp: Any, x: Any) -> Any:
    """Whether x is infinite"""
    return xp.abs(x) == math.inf


@composite(promote="to_float")
def isfinite(xp: Any, x: Any) -> Any:
    """Whether x is neither infinite nor NaN"""
    return xp.abs(x) < math.inf


@primitive(elementwise, promote="all", conditions=1, elementwise=True)
def _where(xp: Any, condition: Any, a: Any, b: Any) -> Any:
    """a where the condition holds, b elsewhere"""
    if xp is not np or condition.size < _BRANCHLESS or a.dtype.kind != "f":
        return xp.where(condition, a, b)
    bits = f"i{a.itemsize}"
    chosen = (a.view(bits) ^ b.view(bits)) * condition
    chosen ^= b.view(bits)
    return chosen.view(a.dtype)


@_where.gradient
def _(dy: Any, y: Any, condition: Any, a: Any, b: Any) -> Any:
    return None, _where(condition, dy, 0), _where(condition, 0, dy)


@function
def where(condition: Any, a: Any, b: Any) -> Variable:
    """a where the condition holds, b elsewhere. Both are computed; fl.cond computes only one."""
    others = [operand for operand in (a, b) if isinstance(operand, Variable)]
    condition = variables("where", condition, *others)[0]
    return _where(condition if condition.dtype == BOOL else condition != 0, a, b)


@primitive(elementwise, conditions=1, elementwise=True, public=False)
def keep(xp: Any, mask: Any, x: Any, out: Any = None) -> Any:
    """`where(mask, x, 0)` for floats. Unlike a product, it drops NaN; unlike `where`, in place."""
    bits = f"i{x.itemsize}"
    return xp.multiply(x.view(bits), mask, out if out is None else out.view(bits)).view(x.dtype)


@keep.gradient
def _(dy: Any, y: Any, mask: Any, x: Any) -> Any:
    return None, keep(mask, dy)


@primitive(lambda x, dtype: Type(x.shape, dtype), promote="none", elementwise=True)
def _cast(xp: Any, x: Any, *, dtype: DType) -> Any:
    """x in another dtype"""
    return x.astype(dtype)


@_cast.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return cast(dy, x.dtype)


@function
def cast(x: Any, dtype: Any) -> Variable:
    """x in another dtype. A gradient passes between floats only."""
    return _cast(x, as_dtype(dtype))


@composite(differentiable=False)
def stop_gradient(xp: Any, x: Any) -> Any:
    """x, but no gradient flows back through it"""
    return x


@composite()
def _identity(xp: Any, x: Any) -> Any:
    """x, as a new variable"""
    return x


@_identity.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy


@function
def identity(x: Any) -> Variable:
    """x, as a new variable. For a size it is the identity matrix, as in NumPy."""
    return ops.eye(x) if isinstance(x, Integral | Dim) else _identity(x)


@composite(promote="to_float")
def nan_to_num(
    xp: Any, x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Any:
    """x, with the numbers nan, posinf and neginf in place of NaN and the infinities"""
    largest = float(np.finfo(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    for name, number in {"nan": nan, "posinf": high, "neginf": low}.items():
        require_number(name, number)
    return where(isfinite(x), x, where(x > 0, high, where(x < 0, low, xp.full_like(x, nan))))
