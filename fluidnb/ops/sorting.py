"""Sorting. Equal elements keep their order, and NaN counts as the largest."""

from typing import Any

from fluidnb.ops import fast_paths
from fluidnb.ops.indexing import ALL
from fluidnb.ops.shapes import axis_of, replaced, require_count
from fluidnb.program import ShapeError, Type, Variable
from fluidnb.program.types import INT64
from fluidnb.registry import composite, primitive


def _places(x: Variable, axis: int) -> Type:
    axis_of(axis, x.ndim)
    return Type(x.shape, INT64)


@primitive(_places)
def argsort(xp: Any, x: Any, axis: int = -1) -> Any:
    """The places of the elements along an axis, from the smallest to the largest"""
    if fast_paths.is_large(x) and x.dtype.kind == "f":
        return fast_paths.stable_argsort(x, axis)
    return xp.argsort(x, axis, kind="stable")


@composite()
def sort(xp: Any, x: Any, axis: int = -1) -> Any:
    """x in rising order along an axis"""
    return xp.take_along_axis(x, argsort(x, axis), axis)


@composite(multiple=True)
def top_k(xp: Any, x: Any, *, k: int, axis: int = -1) -> Any:
    """The k largest elements along an axis, largest first, and their places"""
    axis = axis_of(axis, x.ndim)
    size, shape = x.shape[axis], replaced(x.shape, axis, require_count("k", k, 0))
    if isinstance(size, int) and k > size:
        raise ShapeError(f"top_k cannot take {k} elements from an axis of {size}.")
    falling = size - 1 - xp.flip(argsort(xp.flip(x, axis), axis), axis)
    places = xp.expect_shape(falling[(*[ALL] * axis, slice(k))], shape)
    return xp.take_along_axis(x, places, axis), places
