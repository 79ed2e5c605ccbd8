"""Elementary functions."""

import functools
import math
from typing import Any

import numpy as np

from fluidnb import ops
from fluidnb.ops.shapes import numbers, require_count
from fluidnb.ops.ufuncs import binary, unary
from fluidnb.registry import composite

exp = unary("exp", "e ** x")


@exp.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * y


expm1 = unary("expm1", "e ** x - 1, accurate near 0")


@expm1.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * exp(x)


log = unary("log", "The natural logarithm")


@log.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / x


log1p = unary("log1p", "log(1 + x), accurate near 0")


@log1p.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / (1 + x)


# Not log(x) / log(base), which puts log10(1000) just below 3.
log2 = unary("log2", "The logarithm to base 2")
log10 = unary("log10", "The logarithm to base 10")


@log2.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / (x * math.log(2))


@log10.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / (x * math.log(10))


@composite(promote="to_float")
def logaddexp(xp: Any, a: Any, b: Any) -> Any:
    """log(e ** a + e ** b), without overflow"""
    return xp.maximum(a, b) + xp.log1p(xp.exp(-xp.abs(_gap(a, b))))


@logaddexp.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    gap = _gap(a, b)
    return dy * ops.sigmoid(gap), dy * ops.sigmoid(-gap)


def _gap(a: Any, b: Any) -> Any:
    return ops.where((a == b) & ops.isinf(a), 0, a - b)


sqrt = unary("sqrt", "The square root")


@sqrt.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / (2 * y)


@composite(promote="to_float")
def rsqrt(xp: Any, x: Any) -> Any:
    """1 / sqrt(x)"""
    return 1 / xp.sqrt(x)


@rsqrt.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * (-0.5 * y**3)


@composite(promote="all")
def square(xp: Any, x: Any) -> Any:
    """x * x"""
    return x * x


@square.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * (2 * x)


@composite(promote="to_float")
def reciprocal(xp: Any, x: Any) -> Any:
    """1 / x"""
    return 1 / x


@reciprocal.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return -(dy * y * y)


abs = unary("abs", "The absolute value; its gradient at 0 is 0.", promote="all")


@abs.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * sign(x)


sign = unary("sign", "-1, 0 or 1", numbers, promote="all", differentiable=False)
floor = unary("floor", "The largest whole number up to x", differentiable=False)
ceil = unary("ceil", "The smallest whole number from x on", differentiable=False)
rint = unary("rint", "The nearest whole number; a tie goes to the even one.", differentiable=False)


@composite(promote="to_float", differentiable=False)
def round(xp: Any, x: Any, decimals: int = 0) -> Any:
    """x, rounded to a number of decimals; a tie goes to the even digit."""
    require_count("decimals", decimals, -30, 30)
    scale = 10.0 ** math.fabs(decimals)
    if decimals < 0:
        return xp.rint(x / scale) * scale
    return xp.rint(x * scale) / scale if decimals else xp.rint(x)


sin = unary("sin", "The sine")


@sin.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * cos(x)


cos = unary("cos", "The cosine")


@cos.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return -(dy * sin(x))


tan = unary("tan", "The tangent")


@tan.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * (1 + y * y)


arcsin = unary("arcsin", "The inverse sine")


@arcsin.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / sqrt((1 - x) * (1 + x))


arccos = unary("arccos", "The inverse cosine")


@arccos.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return -(dy / sqrt((1 - x) * (1 + x)))


arctan = unary("arctan", "The inverse tangent")


@arctan.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / (1 + x * x)


arctan2 = binary("arctan2", "The angle of the point (b, a)", promote="to_float")


@arctan2.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    square = a * a + b * b
    scaled = dy / ops.where(square == 0, 1, square)  # at the origin the gradient is 0
    return scaled * b, -(scaled * a)


sinh = unary("sinh", "The hyperbolic sine")


@sinh.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * cosh(x)


cosh = unary("cosh", "The hyperbolic cosine")


@cosh.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * sinh(x)


tanh = unary("tanh", "The hyperbolic tangent")


@tanh.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * (1 - y * y)


@composite(promote="to_float")
def arcsinh(xp: Any, x: Any) -> Any:
    """The inverse hyperbolic sine"""
    size = xp.abs(x)
    return xp.sign(x) * xp.log1p(size + size / (1 / size + xp.sqrt(1 + 1 / (x * x))))


@arcsinh.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / cosh(y)


@composite(promote="to_float")
def arctanh(xp: Any, x: Any) -> Any:
    """The inverse hyperbolic tangent"""
    return 0.5 * (xp.log1p(x) - xp.log1p(-x))


@composite(promote="to_float")
def erf(xp: Any, x: Any) -> Any:
    """The error function"""
    # NumPy has none. erf(x) = tanh(x * p(t)) keeps the relative error small near 0 and near 1.
    limit, offset, scale, coefficients = _erf_fit(x.dtype == np.float64)
    t = scale / (xp.clip(x * x, None, limit**2) + 16) + offset
    return xp.tanh(x * functools.reduce(lambda p, c: p * t + c, coefficients))


@erf.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * (exp(-(x * x)) * (2 / math.sqrt(math.pi)))


@functools.cache
def _erf_fit(double: bool) -> tuple[float, float, float, list[float]]:
    """Fit p to the standard library's erf, up to the limit past which erf rounds to 1."""
    limit, degree = (6.0, 24) if double else (4.0, 6)
    x = limit * (1 + np.polynomial.chebyshev.chebpts1(400)) / 2
    value, rest = np.vectorize(math.erf)(x), np.vectorize(math.erfc)(x)
    target = np.log1p(2 * value / rest) / (2 * x)
    fit = np.polynomial.Chebyshev.fit(1 / (x * x + 16), target, degree, w=rest + 1e-6)
    offset, scale = fit.mapparms()
    return limit, offset, scale, [*np.polynomial.chebyshev.cheb2poly(fit.coef)[::-1]]
