"""Ops that copy elements to new places: borders, repeats, shifts, triangles and diagonals."""

import math
from typing import Any

import numpy as np

from fluidnb import ops
from fluidnb.ops.functions import function
from fluidnb.ops.indexing import ALL, exactly
from fluidnb.ops.shapes import (
    axes_of,
    axis_of,
    listed,
    padded,
    replaced,
    require_choice,
    require_count,
    require_size,
    variables,
)
from fluidnb.program import Shape, ShapeError, Size, Variable
from fluidnb.program.dims import smaller
from fluidnb.program.types import convert
from fluidnb.registry import composite, primitive


def _padded(x: Variable, widths: Any, value: float) -> Shape:
    return tuple(size + a + b for size, (a, b) in zip(x.shape, widths, strict=True))


@primitive(_padded)
def _pad(xp: Any, x: Any, *, widths: Any, value: float) -> Any:
    """x inside a border of one value"""
    pairs = [*zip(x.shape, widths, strict=True)]
    result = xp.full([size + a + b for size, (a, b) in pairs], value, x.dtype)
    result[tuple(slice(a, a + size) for size, (a, _) in pairs)] = x
    return result


@_pad.gradient
def _(dy: Any, y: Any, x: Any, widths: Any) -> Any:
    key = tuple(slice(a, a + size) for size, (a, _) in zip(x.shape, widths, strict=True))
    return exactly(dy, key, x.shape)


@function
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Any:
    """x with a border, as in NumPy.

    `pad_width` is a (before, after) pair for each axis, or one pair or number for all. The `mode`
    is constant, which fills with `constant_values`, or edge, reflect, symmetric or wrap.
    """
    (x,) = variables("pad", x)
    require_choice("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    filling = convert(constant_values, x.dtype, "`constant_values`")
    if filling.ndim:
        raise ShapeError(f"`constant_values` is one number, but got {constant_values!r}.")
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))
    except ValueError:
        raise ShapeError(
            f"pad takes a (before, after) pair for each of {x.ndim} axes, or one for all, "
            f"but got {pad_width}.",
            offenders=[x],
        ) from None
    widths = [[require_count("pad_width", width, 0) for width in pair] for pair in pairs]
    if mode == "constant":
        return _pad(x, widths, filling.item() if not x.is_float else float(constant_values))
    with x.program:
        for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
            if size == 0 and (before or after):
                raise ShapeError(f'Axis {axis} is empty, so mode "{mode}" has nothing to repeat.')
            if before or after:
                places = ops.iota(size + before + after) - before
                x = ops.take(x, _border(places, size, mode), axis)
    return x


def _border(places: Variable, size: Size, mode: str) -> Any:
    """The element that stands at each place, inside an axis or beyond its ends."""
    if mode == "edge":
        return ops.clip(places, 0, size - 1)
    if mode == "wrap":
        return places % size
    period = 2 * size - (2 if mode == "reflect" else 0)
    places = places % ops.maximum(period, 1)
    return ops.where(places < size, places, period - (mode == "symmetric") * 1 - places)


@composite()
def flip(xp: Any, x: Any, axis: Any = None) -> Any:
    """x with its elements reversed along the given axes, or along all"""
    axes = axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else None) for i in range(x.ndim))]


@flip.gradient
def _(dy: Any, y: Any, x: Any, axis: Any) -> Any:
    return flip(dy, axis)


@composite()
def tril(xp: Any, x: Any, k: int = 0) -> Any:
    """x with zeros above its k-th diagonal"""
    return xp.where(_diagonals(x) <= _offset(k), x, xp.zeros((), x.dtype))


@composite()
def triu(xp: Any, x: Any, k: int = 0) -> Any:
    """x with zeros below its k-th diagonal"""
    return xp.where(_diagonals(x) >= _offset(k), x, xp.zeros((), x.dtype))


def _diagonals(x: Variable) -> Variable:
    return ops.iota(x.shape[-1]) - ops.iota(x.shape[axis_of(-2, x.ndim)])[:, None]


def _offset(k: Any) -> int:
    return require_count("k", k, -math.inf)


@composite()
def diagonal(xp: Any, x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """The diagonal of axis1 and axis2, or the one offset above it, along a new last axis"""
    x, k = xp.moveaxis(x, (axis1, axis2), (-2, -1)), _offset(offset)
    x = x[..., k:] if k > 0 else x[..., -k:, :]
    places = xp.iota(smaller(*x.shape[-2:]))
    return x[..., places, places]


@composite(public=False)
def trace(xp: Any, x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """The sum along a diagonal"""
    return diagonal(x, offset, axis1, axis2).sum(-1)


@composite()
def diag(xp: Any, x: Any, k: int = 0) -> Any:
    """A matrix's k-th diagonal, or the matrix that has a vector there"""
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag takes a vector or a matrix, but got {x.ndim} axes.")
    row = pad(x, (max(_offset(k), 0), max(-k, 0)))
    return xp.where(xp.eye(row.size, k=k, dtype=bool), row, xp.zeros((), x.dtype))


@composite()
def tile(xp: Any, x: Any, *, reps: Any) -> Any:
    """Copies of x side by side, `reps` along each axis"""
    counts = tuple(require_size("reps", count) for count in listed(reps))
    rank = max(x.ndim, len(counts))
    pairs = [*zip(padded(counts, rank), padded(x.shape, rank), strict=True)]
    spaced = x.reshape([size for _, own in pairs for size in (1, own)])
    copies = xp.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return copies.reshape([count * own for count, own in pairs])


@composite()
def repeat(xp: Any, x: Any, *, repeats: Any, axis: int | None = None) -> Any:
    """Each element `repeats` times in a row, along an axis or in the flattened array"""
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    size = x.shape[axis]
    if len(counts := listed(repeats)) != 1:
        if len(counts) != size:
            raise ShapeError(f"repeat takes one count, or one for each of {size} elements.")
        counts = [require_count("repeats", count, 0) for count in counts]
        return xp.take(x, np.arange(size).repeat(counts), axis)
    count = require_size("repeats", counts[0])
    spaced = x[(*[ALL] * (axis + 1), None)]
    copies = xp.broadcast_to(spaced, replaced(x.shape, axis, size, count))
    return copies.reshape(replaced(x.shape, axis, size * count))


@composite()
def roll(xp: Any, x: Any, *, shift: Any, axis: Any = None) -> Any:
    """x moved by shift along axes, or as a flat array; what leaves one end enters the other"""
    if axis is None:
        return roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts, axes = listed(shift), listed(axis)
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(f"roll takes one shift, or one for each of the axes {axis}.")
    for by, i in zip(shifts * len(axes), axes, strict=False):
        size = x.shape[axis_of(i, x.ndim)]
        x = xp.take(x, (xp.iota(size) - require_count("shift", by, -math.inf)) % size, i)
    return x


@composite()
def diff(xp: Any, x: Any, n: int = 1, axis: int = -1) -> Any:
    """The differences between neighbours along an axis, taken n times"""
    before = [ALL] * axis_of(axis, x.ndim)
    for _ in range(require_count("n", n, 0, 64)):
        x = x[(*before, slice(1, None))] - x[(*before, slice(-1))]
    return x
