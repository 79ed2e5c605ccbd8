"""Ops that rearrange elements without arithmetic."""

import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fluidnb.ops import fast_paths
from fluidnb.ops.functions import function
from fluidnb.ops.indexing import clamp, exactly
from fluidnb.ops.shapes import (
    axes_of,
    axis_of,
    broadcast,
    listed,
    padded,
    product,
    replaced,
    require_count,
    same,
    variables,
)
from fluidnb.program import Shape, ShapeError, Size, Variable
from fluidnb.program.dims import as_shape, as_size, show_shape, terms_of, when_large
from fluidnb.registry import composite, primitive


def _reshaped(x: Variable, shape: Shape) -> Shape:
    have, want = terms_of(x.size), terms_of(product(shape))
    if have.keys() == want.keys() and have != want:
        raise ShapeError(
            f"reshape keeps the number of elements, but {show_shape(x.shape)} has {x.size} "
            f"and {show_shape(shape)} has {product(shape)}.",
            "Change the new shape; one size in it may be -1.",
        )
    return shape


@primitive(_reshaped, view=True)
def _reshape(xp: Any, x: Any, *, shape: Shape) -> Any:
    """The same elements in another shape"""
    if x.size >= fast_paths.LARGE and xp is np and fast_paths.thrashes_cache(x):
        x = x if shape[-1] == x.shape[-1] else fast_paths.row_major_copy(x)
    return x.reshape(shape)


@_reshape.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return _reshape(dy, x.shape)


@function
def reshape(x: Any, shape: Any) -> Variable:
    """The same elements in another shape. One size may be -1."""
    (x,) = variables("reshape", x)
    sizes = as_shape(shape, allow_inferred=True)
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        if sizes.count(-1) > 1 or rest == 0:
            raise ShapeError(f"The -1 in {show_shape(sizes)} could stand for several sizes.")
        sizes = replaced(sizes, sizes.index(-1), x.size // rest)
    return _reshape(x, sizes)


@primitive(lambda x, shape: shape, view=True, public=False)
def expect_shape(xp: Any, x: Any, *, shape: Shape) -> Any:
    """x, after a check that it has this shape at run time"""
    if x.shape != shape:
        raise ValueError(f"an array has shape {x.shape}, but its use needs {shape}")
    return x


@expect_shape.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return expect_shape(dy, x.shape)


@composite()
def ravel(xp: Any, x: Any) -> Any:
    """All elements along one axis"""
    return _reshape(x, (x.size,))


@composite()
def squeeze(xp: Any, x: Any, axis: Any = None) -> Any:
    """x without the given axes of size 1, or without all that are declared as 1"""
    axes = [i for i in axes_of(axis, x.ndim) if axis is not None or x.shape[i] == 1]
    for i in axes:
        if when_large(x.shape[i]) != 1:
            raise ShapeError(f"squeeze removes axes of size 1, but axis {i} has {x.shape[i]}.")
    return _reshape(x, tuple(size for i, size in enumerate(x.shape) if i not in axes))


@composite()
def expand_dims(xp: Any, x: Any, *, axis: Any) -> Any:
    """x with new axes of size 1 at the given places"""
    new = listed(axis)
    rank = x.ndim + len(new)
    axes, sizes = axes_of(new, rank), iter(x.shape)
    return _reshape(x, tuple(1 if i in axes else next(sizes) for i in range(rank)))


def _transposed(x: Variable, axes: Any) -> Shape:
    order = axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"transpose needs an order for all {x.ndim} axes, but got {axes}.")
    return x.shape[::-1] if axes is None else tuple(x.shape[i] for i in order)


@primitive(_transposed, view=True)
def transpose(xp: Any, x: Any, axes: Any = None) -> Any:
    """x with its axes in the given order, or reversed"""
    return x.T if axes is None else x.transpose(axes)


@transpose.gradient
def _(dy: Any, y: Any, x: Any, axes: Any) -> Any:
    return dy.T if axes is None else transpose(dy, np.argsort(axes_of(axes, x.ndim)).tolist())


@function
def swapaxes(x: Any, axis1: int, axis2: int) -> Variable:
    """x with axis1 and axis2 exchanged."""
    (x,) = variables("swapaxes", x)
    a, b = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return transpose(x, [{a: b, b: a}.get(i, i) for i in range(x.ndim)])


@function
def moveaxis(x: Any, source: Any, destination: Any) -> Variable:
    """x with its source axis, or several, moved to destination."""
    (x,) = variables("moveaxis", x)
    moved, places = axes_of(listed(source), x.ndim), axes_of(listed(destination), x.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis needs one place for each of {source}, but got {destination}.")
    order = [i for i in range(x.ndim) if i not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@primitive(same, view=True)
def ascontiguousarray(xp: Any, x: Any) -> Any:
    """x, laid out row by row in memory"""
    if fast_paths.is_large(x) and not x.flags.c_contiguous:
        return fast_paths.row_major_copy(x)
    return xp.asarray(x, order="C")


@ascontiguousarray.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return ascontiguousarray(dy)


def _broadcast_shape(x: Variable, shape: Shape) -> Shape:
    if broadcast(x.shape, shape) != shape:
        raise ShapeError(f"{show_shape(x.shape)} does not broadcast to {show_shape(shape)}.")
    return shape


@primitive(_broadcast_shape, view=True)
def _broadcast_to(xp: Any, x: Any, *, shape: Shape) -> Any:
    """x, repeated along its missing axes and those of size 1"""
    return xp.broadcast_to(x, shape)


@_broadcast_to.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return unbroadcast(dy, x.shape)


@function
def broadcast_to(x: Any, shape: Any) -> Variable:
    """x, repeated along its missing axes and those of size 1."""
    return _broadcast_to(x, as_shape(shape))


def broadcast_axes(small: Shape, large: Shape) -> list[int]:
    """The axes of `large` along which `small` is repeated."""
    return [i for i, size in enumerate(padded(small, len(large))) if size != large[i]]


@composite(public=False)
def unbroadcast(xp: Any, x: Any, *, shape: Shape) -> Any:
    """The sum over the axes that broadcasting from this shape added"""
    axes = broadcast_axes(shape, x.shape)
    return _reshape(xp.sum(x, axes) if axes else x, shape)


@unbroadcast.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return broadcast_to(dy, x.shape)


def _joined(*parts: Variable, axis: int) -> Shape:
    first = parts[0]
    axis = axis_of(axis, first.ndim)
    for part in parts:
        if part.ndim != first.ndim or replaced(part.shape, axis) != replaced(first.shape, axis):
            raise ShapeError(
                f"concatenate needs equal sizes off axis {axis}, but got "
                f"{show_shape(first.shape)} and {show_shape(part.shape)}.",
                "Join along the axis that differs, or reshape the parts.",
            )
    return replaced(first.shape, axis, sum(part.shape[axis] for part in parts))


@primitive(_joined, promote="all")
def _concatenate(xp: Any, *parts: Any, axis: int) -> Any:
    """The parts, joined along an axis"""
    return xp.concatenate(parts, axis)


@_concatenate.gradient
def _(dy: Any, y: Any, *parts: Any, axis: int) -> Any:
    return _pieces(dy, [part.shape[axis] for part in parts], axis)


def _pieces(x: Variable, sizes: Sequence[Size], axis: int) -> list[Variable]:
    axis = axis_of(axis, x.ndim)
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        exactly(x, (*[slice(None)] * axis, slice(*end)), replaced(x.shape, axis, size))
        for end, size in zip(ends, sizes, strict=True)
    ]


def _parts(name: str, arrays: Any) -> list[Any]:
    is_list = not isinstance(arrays, Variable) and np.iterable(arrays)
    parts = list(arrays) if is_list else []
    if not parts:
        raise ShapeError(f"{name} takes a list of one or more arrays.", f"Write `{name}([a, b])`.")
    return parts


@function
def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Variable:
    """A list of arrays, joined along an existing axis."""
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts = [ravel(part) for part in variables("concatenate", *parts)]
    return _concatenate(*parts, axis=0 if axis is None else axis)


@composite(promote="all")
def _stack(xp: Any, *parts: Any, axis: int) -> Any:
    """The parts, joined along a new axis"""
    for part in parts:
        if part.shape != parts[0].shape:
            raise ShapeError(
                f"stack needs equal shapes, but got {show_shape(parts[0].shape)} "
                f"and {show_shape(part.shape)}.",
                "To join along an existing axis, use fl.concatenate.",
            )
    place = axis_of(axis, parts[0].ndim + 1)
    return _concatenate(*[part[(*[slice(None)] * place, None)] for part in parts], axis=place)


@_stack.gradient
def _(dy: Any, y: Any, *parts: Any, axis: int) -> Any:
    return [dy[(*[slice(None)] * axis_of(axis, dy.ndim), i)] for i in range(len(parts))]


@function
def stack(arrays: Sequence[Any], axis: int = 0) -> Variable:
    """A list of arrays of one shape, joined along a new axis."""
    return _stack(*_parts("stack", arrays), axis=axis)


@function
def vstack(arrays: Sequence[Any]) -> Variable:
    """A list of arrays joined along axis 0; a vector counts as a row."""
    parts = variables("vstack", *_parts("vstack", arrays))
    return concatenate([v if v.ndim > 1 else v.reshape(1, v.size) for v in parts])


@function
def hstack(arrays: Sequence[Any]) -> Variable:
    """A list of arrays joined along axis 1, or vectors joined end to end."""
    parts = variables("hstack", *_parts("hstack", arrays))
    return concatenate([v if v.ndim else v[None] for v in parts], int(parts[0].ndim > 1))


@composite(multiple=True)
def _split(xp: Any, x: Any, *, sizes: Shape, axis: int) -> Any:
    """Consecutive pieces along an axis"""
    total: Size = sum(sizes)
    return _pieces(_reshape(x, replaced(x.shape, axis, total)), sizes, axis)


@_split.gradient
def _(dy: Any, y: Any, x: Any, axis: int) -> Any:
    return _reshape(concatenate(dy, axis), x.shape)


@function
def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Variable]:
    """x in pieces along an axis.

    `indices_or_sections` is a number of equal pieces, or a list of rising indices to cut at.
    """
    (x,) = variables("split", x)
    axis = axis_of(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(indices_or_sections, Integral):
        count = require_count("sections", indices_or_sections, 1, 100_000)
        if isinstance(size, int) and size % count:
            raise ShapeError(
                f"split cannot cut axis {axis}, of size {size}, into {count} equal pieces.",
                "Check the axis (the default is 0), or pass the indices to cut at.",
                offenders=[x],
            )
        return list(_split(x, [size // count] * count, axis))
    cuts = [as_size(cut) for cut in listed(indices_or_sections)]
    ends = [0, *(clamp(cut, size) for cut in cuts), size]
    sizes = [stop - start for start, stop in itertools.pairwise(ends)]
    if any(isinstance(piece, int) and piece < 0 for piece in map(when_large, sizes)):
        raise ShapeError(f"split's indices must rise, but got {cuts}.", offenders=[x])
    return list(_split(x, sizes, axis))
