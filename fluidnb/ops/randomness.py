"""Random ops. Their numbers depend only on (seed, op, run, step), so they can be replayed."""

import math
from typing import Any

from fluidnb.ops.functions import function
from fluidnb.ops.shapes import require_number, variables
from fluidnb.program import DType, Shape, ShapeError, Type, Variable
from fluidnb.program.dims import as_shape
from fluidnb.program.program import open_program
from fluidnb.program.types import FLOAT32, as_dtype
from fluidnb.registry import OpDef, composite, primitive


def _key(*words: int) -> int:
    """Mix whole numbers into 64 bits, with the constants of SplitMix64."""
    key = 0
    for word in words:
        key = (key + word + 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        key ^= key >> 31
    return key


@primitive(lambda shape, stream: Type(shape, FLOAT32), public=False)
def uniform(xp: Any, *, shape: tuple[int, ...], stream: int, counter: tuple[int, ...]) -> Any:
    """Numbers from 0 up to 1: a hash of each element's place, the same on every device"""
    key = _key(stream, *counter)
    bits = xp.arange(math.prod(shape), dtype="uint32")
    bits += xp.uint32(key % 2**32)
    for shift, factor, salt in ((16, 0x85EBCA6B, key >> 32), (13, 0xC2B2AE35, 0)):
        bits ^= bits >> shift
        bits *= xp.uint32(factor)
        bits ^= xp.uint32(salt)
    bits >>= 8
    return (bits.view("int32").astype(FLOAT32) * xp.float32(2**-24)).reshape(shape)


@composite(promote="to_float")
def _dropout(xp: Any, x: Any, *, rate: float, stream: int) -> Any:
    """In training, x with a random share of its elements zeroed and the rest scaled up"""
    require_number("rate", rate, 0, 1)
    shape: Shape = x.shape
    kept = xp.where(uniform(shape, stream) >= rate, x, 0)
    return xp.where(xp.is_training(), kept * (1 / (1 - rate) if rate < 1 else 0), x)


@_dropout.gradient
def _(dy: Any, y: Any, x: Any, rate: float, stream: int) -> Any:
    return _dropout(dy, rate, stream)


@function
def dropout(x: Any, rate: float = 0.5) -> Variable:
    """In training, zero each element with probability `rate` and scale the rest to keep the mean.

    Every training run and every step of a loop draws a fresh mask. Otherwise x passes unchanged.
    """
    (x,) = variables("dropout", x)
    return _dropout(x, rate, x.program.count("random stream"))


@composite(differentiable=False)
def _random_uniform(xp: Any, *, shape: Shape, stream: int, dtype: DType) -> Any:
    """Numbers spread evenly from 0 up to 1"""
    return uniform(shape, stream).astype(dtype)


@composite(differentiable=False)
def _random_normal(xp: Any, *, shape: Shape, stream: int, dtype: DType) -> Any:
    """Standard normal numbers, by Box and Muller's transform"""
    radius, angle = uniform((2, *shape), stream)
    return (xp.sqrt(-2 * xp.log1p(-radius)) * xp.cos(2 * math.pi * angle)).astype(dtype)


def _draw(op: OpDef, shape: Any, dtype: Any) -> Variable:
    program = open_program(f"fl.{op.type}")
    chosen = program.default_float if dtype is None else as_dtype(dtype)
    if chosen.kind != "f":
        raise ShapeError(f"{op.type} draws floats, but the dtype is {chosen}.")
    variable = op(as_shape(shape), program.count("random stream"), chosen)
    variable.weak = dtype is None
    return variable


@function
def random_uniform(shape: Any, dtype: Any = None) -> Variable:
    """Numbers from 0 up to 1, fresh in every run and every step of a loop."""
    return _draw(_random_uniform, shape, dtype)


@function
def random_normal(shape: Any, dtype: Any = None) -> Variable:
    """Standard normal numbers, fresh in every run and every step of a loop."""
    return _draw(_random_normal, shape, dtype)
