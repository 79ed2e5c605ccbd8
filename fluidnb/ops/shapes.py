"""Shape rules that several ops share, and checks on ranks, axes and attributes."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from fluidnb.program import Shape, ShapeError, Size, Type, Variable
from fluidnb.program.dims import as_size, show_shape
from fluidnb.program.errors import suggest
from fluidnb.program.program import program_of
from fluidnb.program.types import BOOL
from fluidnb.registry.operands import as_variable


def variables(needed_by: str, *operands: Any) -> list[Variable]:
    """The operands of a function that reads their shapes before it adds an op."""
    program = program_of(operands, needed_by)
    return [as_variable(operand, program) for operand in operands]


def listed(value: Any) -> list[Any]:
    """An attribute that may be one value or several, as a list."""
    several = isinstance(value, tuple | list) or (type(value) is np.ndarray and value.ndim)
    return list(value) if several else [value]


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. A name matches only itself and a literal 1."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        rank = max(len(shape), len(result))
        pairs = [*zip(padded(result, rank), padded(shape, rank), strict=True)]
        for axis, (a, b) in enumerate(pairs, -rank):
            if a != b and a != 1 and b != 1:
                named = isinstance(a, str) or isinstance(b, str)
                raise ShapeError(
                    f"Shapes {' and '.join(show_shape(s) for s in shapes if s)} do not "
                    f"broadcast: axis {axis} is {a} in one and {b} in the other.",
                    "A named size matches only itself or 1. Use one name for both, or add an "
                    "axis with `[:, None]`."
                    if named
                    else "Make the sizes equal or one of them 1; `[:, None]` adds an axis.",
                )
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def elementwise(*inputs: Variable) -> Shape:
    return broadcast(*[v.shape for v in inputs])


def numbers(*inputs: Variable) -> Shape:
    if inputs[0].dtype.kind == "b":
        raise ShapeError(
            "This arithmetic is not defined on booleans.",
            'Use `~`, `&`, `|` and `^` for logic, or convert with `.astype("float32")`.',
        )
    return elementwise(*inputs)


def comparison(*inputs: Variable) -> Type:
    return Type(elementwise(*inputs), BOOL)


def same(x: Variable, *_: Variable, **attrs: Any) -> Shape:
    return x.shape


def axis_of(axis: object, rank: int) -> int:
    """One axis, counted from 0."""
    if not isinstance(axis, Integral) or isinstance(axis, bool):
        raise ShapeError(f"An axis is a whole number, but got {axis!r}.")
    if not -rank <= int(axis) < rank:
        raise ShapeError(
            f"Axis {axis} is out of range for an array of rank {rank}.",
            f"Use an axis from {-rank} to {rank - 1}." if rank else "A scalar has no axes.",
        )
    return int(axis) % rank


def axes_of(axis: object, rank: int) -> tuple[int, ...]:
    """One axis, several, or all for None; counted from 0, in the order given."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(axis_of(a, rank) for a in listed(axis))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"The axes {axis} name one axis twice.")
    return axes


def reduced(shape: Shape, axis: object, keepdims: bool) -> Shape:
    axes = axes_of(axis, len(shape))
    if isinstance(axis, np.ndarray):
        raise ShapeError(f"`axis` is a whole number or a tuple of them, but got {axis!r}.")
    require_flag("keepdims", keepdims)
    return tuple(1 if i in axes else s for i, s in enumerate(shape) if keepdims or i not in axes)


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(values: Variable, axis: int, rank: int) -> Variable:
    """A vector, shaped to run along one axis of an array of this rank."""
    return values[(..., *[None] * (rank - 1 - axis_of(axis, rank)))]


def require_rank(x: Variable, what: str, *axes: str) -> None:
    if x.ndim != len(axes):
        raise ShapeError(
            f"{what} must have shape ({', '.join(axes)}), but has {show_shape(x.shape)}.",
            "Reshape it, or add an axis with `[:, None]`.",
        )


def require_shape(x: Variable, what: str, shape: Shape) -> None:
    if x.shape != shape:
        raise ShapeError(
            f"{what} must have shape {show_shape(shape)}, but has {show_shape(x.shape)}.",
            "Reshape it, or declare it with that shape.",
        )


def require_integers(x: Variable, what: str) -> None:
    if x.dtype.kind not in "iu":
        raise ShapeError(f"{what} must be integers, but got {x.dtype}.", 'Use dtype="int64".')


def require_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> None:
    """A real attribute in a closed range; `above` excludes the lower end."""
    if isinstance(value, Real) and low <= float(value) <= high and not (above and value == low):
        return
    limits = [f"{'above' if above else 'at least'} {low}"] * (low > -math.inf)
    limits += [f"at most {high}"] * (high < math.inf)
    wanted = " ".join(["a number", *[" and ".join(limits)] * bool(limits)])
    raise ShapeError(f"`{name}` must be {wanted}, but got {value!r}.")


def require_count(name: str, value: Any, low: float = 1, high: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        limit = f", at least {low}" * (low > -math.inf) + f", at most {high:,}" * (high < math.inf)
        raise ShapeError(f"`{name}` must be a whole number{limit}, but got {value!r}.")
    return int(value)


def require_size(name: str, value: Any) -> Size:
    """A whole number from 0 up, or a named size."""
    return as_size(value) if isinstance(value, str) else require_count(name, value, 0)


def require_flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (True, False):
        raise ShapeError(f"`{name}` is True or False, but got {value!r}.")
    return bool(value)


def require_choice(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ShapeError(
            f"`{name}` must be one of {', '.join(choices)}, but got {value!r}.",
            suggest(value, choices),
        )
