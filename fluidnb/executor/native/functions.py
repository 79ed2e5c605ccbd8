"""Each elementwise primitive on vectors. NaN and Inf come out where NumPy gives them."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from fluidnb.executor.native.ir import FLAG, I64, Kind, Value

_LN2 = Fraction("0.693147180559945309417232121458176568")
_ROUNDER = 1.5 * 2**52  # adding it rounds a float64 to a whole number, in the lowest bits
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")


def _layout(x: Value) -> tuple[int, int]:
    """A float's mantissa bits and exponent bias."""
    return (23, 127) if x.kind.bits == 32 else (52, 1023)


def _parts(number: Fraction, bits: int, count: int = 2) -> list[float]:
    """A number as a sum of short parts, whose multiples are exact, and the rest."""
    heads = [Fraction(round(number * 2 ** (bits * i)), 2 ** (bits * i)) for i in range(1, count)]
    return [float(b - a) for a, b in itertools.pairwise([Fraction(), *heads, number])]


def _ln2_parts(x: Value) -> list[float]:
    return _parts(_LN2, _layout(x)[0] - 12)


def _as_integer(x: Value) -> Value:
    return x.convert("bitcast", Kind("i", x.kind.bits))


def _as_float(bits: Value) -> Value:
    return bits.convert("bitcast", Kind("f", bits.kind.bits))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x.call("fmuladd", result, coefficient)
    return result  # type: ignore[no-any-return]


def _reduced(x: Value, low: float, high: float) -> tuple[Value, Value]:
    """(n, q) with e ** x = 2 ** n * (1 + q), for x limited to a range. NaN stays in q."""
    mantissa, _ = _layout(x)
    x = (x < low).select(low, x)
    x = (x > high).select(high, x)
    # Adding this rounds to a whole number, which then stands in the lowest bits.
    magic = x.function.constant(x.kind, 1.5 * 2**mantissa)
    shifted = x.call("fmuladd", float(1 / _LN2), magic)
    n, (ln2_high, ln2_low) = shifted - magic, _ln2_parts(x)
    r = n.call("fmuladd", -ln2_low, n.call("fmuladd", -ln2_high, x))
    terms = [1 / math.factorial(k) for k in range(2, 8 if mantissa == 23 else 14)]
    return _as_integer(shifted) - _as_integer(magic), (r * r).call(
        "fmuladd", _polynomial(r, terms), r
    )


def _two_to(n: Value) -> Value:
    mantissa, bias = _layout(n)
    return _as_float((n + bias) << mantissa)


def exp(x: Value) -> Value:
    mantissa, bias = _layout(x)
    n, q = _reduced(x, -(bias + mantissa + 1) * math.log(2), (bias + 1.3) * math.log(2))
    half = n >> 1  # two factors reach the subnormals and overflow, which one could not
    return (q + 1) * _two_to(half) * _two_to(n - half)


def expm1(x: Value) -> Value:
    n, q = _reduced(x, -50, (_layout(x)[1] + 1.3) * math.log(2))
    half = _two_to(n - 1)
    return n.equals(0).select(q.call("copysign", x), half.call("fmuladd", q, half - 0.5) * 2)


def tanh(x: Value) -> Value:
    n, q = _reduced(x.call("fabs") * 2, -1, 40)
    scale = _two_to(n)
    grown = scale.call("fmuladd", q, scale - 1)  # e ** 2|x| - 1
    return (grown / (grown + 2)).call("copysign", x)


def log(x: Value) -> Value:
    mantissa, bias = _layout(x)
    tiny = x < 2.0 ** (1 - bias)
    root_half = _as_integer(x.function.constant(x.kind, math.sqrt(0.5)))
    bits = _as_integer(tiny.select(x * 2.0**mantissa, x)) - root_half
    f = _as_float((bits & (2**mantissa - 1)) + root_half) - 1  # x = 2 ** n * (1 + f)
    n = (bits >> mantissa).to(Kind("i", 32)).to(x.kind)
    n = tiny.select(n - mantissa, n)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2s = f - s * f
    terms = [2 / (2 * k + 3) for k in range(4 if mantissa == 23 else 10)]
    near = f - s * (f - s * s * _polynomial(s * s, terms))
    ln2_high, ln2_low = _ln2_parts(x)
    result = n.call("fmuladd", ln2_high, n.call("fmuladd", ln2_low, near))
    result = (x < math.inf).select(result, x)
    return (x <= 0).select((x < 0).select(x.function.constant(x.kind, math.nan), -math.inf), result)


def log1p(x: Value) -> Value:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding 1 + x dropped
    return u.equals(1).select(x, log(u) + lost.equals(lost).select(lost, 0))


def _sine(name: str, quarter_turns: int) -> Callable[[Value], Value]:
    """sin(x), this many quarter turns further on."""

    def function(x: Value) -> Value:
        narrow, wide = x.kind.bits == 32, x.to(Kind("f", 64))
        shifted = wide.call("fmuladd", float(1 / _HALF_PI), _ROUNDER)
        for part in _parts(_HALF_PI, 32, 2 if narrow else 4):
            wide = (shifted - _ROUNDER).call("fmuladd", -part, wide)
        r, turns = wide.to(x.kind), _as_integer(shifted).to(Kind("i", x.kind.bits)) + quarter_turns
        series = [(-1) ** (k // 2) / math.factorial(k) for k in range(2, 11 if narrow else 18)]
        square = r * r
        sine = (r * square).call("fmuladd", _polynomial(square, series[1::2]), r)
        cosine = square.call("fmuladd", _polynomial(square, series[::2]), 1)
        result = (turns & 1).equals(0).select(sine, cosine)
        result = (turns & 2).equals(0).select(result, -result)
        result = result if quarter_turns else x.equals(0).select(x, result)
        # The parts of pi serve only so far. The C library has the rest, in a loop of 0 or 1 turns.
        far = x.call("fabs") > 2**20
        with x.function.loop(0, far.any().to(I64), carried=[result]) as rare:
            rare.values = [far.select(x.call(name), result)]
        return rare.values[0]

    return function


def maximum(a: Value, b: Value) -> Value:
    return _or_nan(a, a > b).select(a, b)


def minimum(a: Value, b: Value) -> Value:
    return _or_nan(a, a < b).select(a, b)


def _or_nan(a: Value, wins: Value) -> Value:
    return wins | a.differs(a) if a.kind.letter == "f" else wins


def _clip(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _floor_divide(a: Value, b: Value) -> Value:
    safe = (b.equals(0) | b.equals(-1)).select(1, b)  # the processor would trap on these
    quotient = a // safe
    rest = a - quotient * safe
    quotient -= (rest.differs(0) & ((rest ^ safe) < 0)).to(a.kind)
    return b.equals(0).select(0, b.equals(-1).select(-a, quotient))


def _logical(join: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: join(a.to(FLAG), b.to(FLAG))


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.call(name, *others)


# LLVM leaves these to the C library, one element at a time.
BY_ELEMENT = {
    **{name: _intrinsic(name) for name in ("tan", "sinh", "cosh", "log2", "log10")},
    **{f"arc{name}": _intrinsic(f"a{name}") for name in ("sin", "cos", "tan", "tan2")},
    "power": _intrinsic("pow"),
}
INTEGERS_ONLY: dict[str, Callable[..., Value]] = {
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: b.equals(0).select(0, a - _floor_divide(a, b) * b),
}
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **BY_ELEMENT,
    **INTEGERS_ONLY,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "rint")},
    **{f.__name__: f for f in (exp, expm1, tanh, log, log1p, maximum, minimum)},
    "sin": _sine("sin", 0),
    "cos": _sine("cos", 1),
    "add": lambda a, b: a | b if a.kind == FLAG else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": lambda x: x.call("fabs") if x.kind.letter == "f" else (x < 0).select(-x, x),
    "sign": _sign,
    "clip": _clip,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": lambda x: ~x.to(FLAG),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "right_shift": operator.rshift,
    "invert": operator.invert,
    "where": Value.select,
    "keep": lambda mask, x: mask.select(x, 0),
}
