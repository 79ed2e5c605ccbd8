"""Arrays that are not computed yet: expressions over strided reads of buffers.

Elementwise ops grow the expression, and views only change the strides at its leaves. So a whole
chain of both costs one pass over memory, when something finally needs it stored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fluidnb.ops.shapes import broadcast, product
from fluidnb.program import DType, Shape, Size
from fluidnb.program.types import INT64


@dataclass(eq=False)
class Buffer:
    dtype: DType
    shape: Shape
    strides: Shape
    argument: int | None = None  # its place among a region's arrays; None for scratch memory
    lasting: bool = False  # read again at a loop's next step

    def whole(self) -> Ref:
        return Ref(self, self.shape, self.strides)


class Ref(NamedTuple):
    """Elements of a buffer. With no buffer, it stands for their places, as in `iota`."""

    buffer: Buffer | None
    shape: Shape
    strides: Shape
    offset: Size = 0
    steps: tuple[tuple[int, Size], ...] = ()  # (a loop's depth, the stride of its time index)
    indirect: Ref | None = None  # a further offset for each element, read from another buffer

    def viewed(self, view: View) -> Ref | None:
        if (own := view(self)) is None or self.indirect is None:
            return own
        offsets = view(self.indirect)
        return offsets and own._replace(indirect=offsets)

    def at_step(self, depth: int) -> Ref:
        """The slice along axis 0 that a loop's time index picks."""
        steps = (*self.steps, (depth, self.strides[0]))
        inner = self.indirect and self.indirect.at_step(depth)
        return Ref(self.buffer, self.shape[1:], self.strides[1:], self.offset, steps, inner)


View = Callable[[Ref], "Ref | None"]  # None if strides cannot express it


def dense(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of an array whose axes lie in memory in this order, slowest first."""
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = 0 if shape[axis] == 1 else stride, stride * shape[axis]
    return tuple(strides)


def spread(shape: Shape) -> View:
    def view(ref: Ref) -> Ref:
        missing = (0,) * (len(shape) - len(ref.shape))
        return ref._replace(shape=shape, strides=missing + ref.strides)

    return view


def permuted(axes: Sequence[int]) -> View:
    def view(ref: Ref) -> Ref:
        shape, strides = (tuple(values[i] for i in axes) for values in (ref.shape, ref.strides))
        return ref._replace(shape=shape, strides=strides)

    return view


def sliced(starts: Shape, axes: Sequence[tuple[int, int] | None], shape: Shape) -> View:
    """From these starts on; each new axis steps along an old one, (axis, step), or along none."""

    def view(ref: Ref) -> Ref:
        offset = ref.offset + sum(s * stride for s, stride in zip(starts, ref.strides, strict=True))
        strides = [
            0 if along is None or size == 1 else ref.strides[along[0]] * along[1]
            for along, size in zip(axes, shape, strict=True)
        ]
        return ref._replace(shape=shape, strides=tuple(strides), offset=offset)

    return view


def window(starts: Shape, shape: Shape) -> View:
    return sliced(starts, [(axis, 1) for axis in range(len(shape))], shape)


def reshaped(shape: Shape) -> View:
    def view(ref: Ref) -> Ref | None:
        runs: list[tuple[Size, Size]] = []  # evenly spaced stretches, as (length, stride)
        for size, stride in zip(ref.shape, ref.strides, strict=True):
            if runs and size != 1 and runs[-1][1] == stride * size:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        strides: list[Size] = []
        left = list(shape)
        for length, stride in runs:
            counts = (n for n in range(1, len(left) + 1) if product(left[:n]) == length)
            count = len(left) if len(runs) == 1 else next(counts, None)
            if count is None:
                return None
            strides += [s * stride for s in dense(tuple(left[:count]))]
            del left[:count]
        return ref._replace(shape=shape, strides=(*strides, *[0] * len(left)))

    return view


class Expr:
    """An elementwise primitive on other expressions, or a leaf such as "load" or "constant"."""

    __slots__ = ("_refs", "args", "dtype", "leaf", "op", "weight")

    def __init__(self, op: str, dtype: DType, args: Sequence[Expr] = (), leaf: Any = None) -> None:
        self.op, self.dtype, self.args, self.leaf = op, dtype, tuple(args), leaf
        # About how many ops it takes. Parts that are shared count again, up to a point.
        self.weight: int = min(bool(args) + sum(arg.weight for arg in dict.fromkeys(args)), 200)
        self._refs: list[Ref] | None = None

    def nodes(self, seen: set[Expr] | None = None) -> Iterator[Expr]:
        """Each distinct part, after the parts that it reads."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            for arg in self.args:
                yield from arg.nodes(seen)
            yield self

    def refs(self) -> list[Ref]:
        if self._refs is None:
            found = [node.leaf for node in self.nodes() if node.op == "load"]
            self._refs = found + [ref.indirect for ref in found if ref.indirect]
        return self._refs

    def viewed(self, view: View) -> Expr | None:
        new: dict[Expr, Expr] = {}
        for node in self.nodes():
            leaf = node.leaf.viewed(view) if node.op == "load" else node.leaf
            if leaf is None and node.op == "load":
                return None
            new[node] = Expr(node.op, node.dtype, [new[arg] for arg in node.args], leaf)
        return new[self]


def _operator(op: str, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        other = other if isinstance(other, Tensor) else Tensor.of("constant", self.dtype, other)
        return combine(op, self.dtype, *((other, self) if swap else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """An expression with a shape. Its operators let a NumPy kernel be called on it."""

    expr: Expr
    shape: Shape

    @classmethod
    def load(cls, ref: Ref) -> Tensor:
        return cls(Expr("load", ref.buffer.dtype if ref.buffer else INT64, leaf=ref), ref.shape)

    @classmethod
    def of(cls, op: str, dtype: DType, leaf: Any) -> Tensor:
        return cls(Expr(op, dtype, leaf=leaf), ())

    @classmethod
    def iota(cls, length: Size) -> Tensor:
        return cls.load(Ref(None, (length,), dense((length,))))

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def stored(self) -> Ref | None:
        """Where it lies in memory, if it is a plain strided read."""
        ref = self.expr.leaf if self.expr.op == "load" else None
        return ref if ref and ref.buffer and ref.indirect is None else None

    def viewed(self, view: View, shape: Shape) -> Tensor | None:
        expr = self.expr.viewed(view)
        return None if expr is None else Tensor(expr, shape)

    def seen_as(self, view: View, shape: Shape) -> Tensor:
        """`viewed`, for a view that strides can always express."""
        result = self.viewed(view, shape)
        assert result is not None
        return result

    def broadcast_to(self, shape: Shape) -> Tensor:
        return self if shape == self.shape else self.seen_as(spread(shape), shape)

    def reshape(self, shape: Shape) -> Tensor:
        return self.seen_as(reshaped(shape), shape)

    def astype(self, dtype: Any) -> Tensor:
        return self if self.dtype == dtype else combine("cast", np.dtype(dtype), self)

    view = astype  # between integers of one width, the two are the same
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __xor__, __rshift__ = _operator("bitwise_xor"), _operator("right_shift")

    def __mod__(self, power_of_two: int) -> Tensor:
        return _operator("bitwise_and")(self, power_of_two - 1)


def combine(op: str, dtype: DType, *operands: Tensor) -> Tensor:
    shape = broadcast(*[t.shape for t in operands])
    return Tensor(Expr(op, dtype, [t.broadcast_to(shape).expr for t in operands]), shape)
