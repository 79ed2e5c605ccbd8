"""Each primitive that can be compiled, in terms of tensors and kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from fluidnb.executor.fusion.kernels import Product, Reduce
from fluidnb.executor.fusion.scheduling import Rule, Scheduler
from fluidnb.executor.fusion.tensors import (
    Ref,
    Tensor,
    View,
    combine,
    dense,
    permuted,
    reshaped,
    sliced,
    spread,
    window,
)
from fluidnb.executor.lowering.simplifying import transposed_order
from fluidnb.ops.indexing import ALL, Key, clamp
from fluidnb.ops.shapes import axes_of, broadcast, product, reduced, replaced
from fluidnb.program import Operator, Shape, Size
from fluidnb.program.dims import terms_of
from fluidnb.program.types import BOOL, INT64

RULES: dict[str, Rule] = {}


def rule(*types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, function))
        return function

    return register


def _constant(like: Tensor, value: float) -> Tensor:
    return Tensor.of("constant", like.dtype, value)


def _size(size: Size) -> Tensor:
    return Tensor.of("size", INT64, size)


def _require_equal(s: Scheduler, a: Size, b: Size) -> None:
    s.guards += [a - b, b - a]


@rule("elementwise")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    (output,) = op.outputs
    operands = [x if x.shape == output.shape else s.cheap(x) for x in inputs]
    return combine(op.type, output.dtype, *operands)


@rule("broadcast_to")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    return s.cheap(inputs[0]).broadcast_to(op.outputs[0].shape)


@rule("reshape", "expect_shape")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    (x,), shape = inputs, op.outputs[0].shape
    for a, b in zip(x.shape, shape, strict=True) if op.type == "expect_shape" else ():
        _require_equal(s, a, b)
    _require_equal(s, product(x.shape), product(shape))
    return s.viewed(x, reshaped(shape), shape)


@rule("transpose")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    order = transposed_order(op.attrs, op.inputs[0].ndim)
    return inputs[0].seen_as(permuted(order), op.outputs[0].shape)


@rule("ascontiguousarray")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    (x,) = inputs
    spanning = [axis for axis in s.layout(x) if x.shape[axis] != 1]
    return x if spanning == sorted(spanning) else s.stored(x, s.target(op))


def _spelled_out(key: Key, rank: int) -> Key:
    """A key with a slice for each axis that it skips."""
    used = sum(item is not None and item is not ... for item in key)
    at = next((i for i, item in enumerate(key) if item is ...), len(key))
    return (*key[:at], *[ALL] * (rank - used), *key[at + 1 :])


def _slicing(s: Scheduler, key: Key, shape: Shape, result: Shape) -> View:
    starts: list[Size] = []
    axes: list[tuple[int, int] | None] = []
    for item in _spelled_out(key, len(shape)):
        if item is None:
            axes.append(None)
            continue
        size, start = shape[len(starts)], item.start if isinstance(item, slice) else item
        if not isinstance(item, slice):
            starts.append(start + size if all(n < 0 for n in terms_of(start).values()) else start)
            s.guards += [starts[-1], size - 1 - starts[-1]]
            continue
        step = item.step or 1
        if step > 0:
            first = clamp(start or 0, size)
        else:  # counted from the other end
            first = size - 1 - (0 if start is None else clamp(-1 - start, size))
        # The last element must exist too, whatever the declared shape promises.
        last = first + step * (result[len(axes)] - 1)
        s.guards += [first, last, size - 1 - first, size - 1 - last]
        axes.append((len(starts), step))
        starts.append(first)
    return sliced(tuple(starts), axes, result)


@rule("slice")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    (x,), shape = inputs, op.outputs[0].shape
    return x.seen_as(_slicing(s, op.attrs["key"], x.shape, shape), shape)


def _add_into(s: Scheduler, part: Ref | None, values: Tensor) -> None:
    assert part is not None
    s.store(part, Tensor.load(part) + values)


@rule("slice_add")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    target, values = s.writable(op), inputs[1]
    _add_into(s, target.viewed(_slicing(s, op.attrs["key"], target.shape, values.shape)), values)
    return Tensor.load(target)


def _checked(index: Tensor, low: Size, size: Size) -> Tensor:
    """An index, counted from 0. One out of range stops the run, and reads as 0 until then."""
    return combine("checked", INT64, index.astype(INT64), _size(low), _size(size))


@rule("check_range")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    return s.stored(_checked(inputs[0], 0, op.attrs["size"]).astype(inputs[0].dtype))


def _picked(s: Scheduler, base: Ref, indices: Sequence[Tensor], key: Key, shape: Shape) -> Ref:
    """base[key], as strides for the sliced axes and stored offsets for the indexed ones."""
    count, arrays = len(broadcast(*[index.shape for index in indices])), iter(indices)
    offsets, axis, kept = _size(0), 0, 0
    first = None  # where the index arrays' axes go, if they are all neighbours
    plain = []
    for item in _spelled_out(key, len(base.shape)):
        if item is None or isinstance(item, slice):
            kept += 1
        elif first is None:
            first = kept
        if type(item) is str:
            size = base.shape[axis]
            offsets = offsets + _checked(s.cheap(next(arrays)), -size, size) * _size(
                base.strides[axis]
            )
        plain.append(0 if type(item) is str else item)
        axis += item is not None
    places = [i for i, item in enumerate(key) if isinstance(item, int | str)]
    first = first or 0 if places[-1] - places[0] < len(places) else 0
    rest = base.viewed(
        _slicing(s, tuple(plain), base.shape, shape[:first] + shape[first + count :])
    )
    stored = s.stored(offsets).stored
    assert rest is not None and stored is not None
    strides = (*rest.strides[:first], *[0] * count, *rest.strides[first:])
    around = (*[0] * first, *stored.strides, *[0] * (len(shape) - first - count))
    indirect = stored._replace(shape=shape, strides=around)
    return rest._replace(shape=shape, strides=strides, indirect=indirect)


def _in_memory(s: Scheduler, value: Tensor) -> Ref:
    ref = s.stored(value).stored
    assert ref is not None
    return ref


@rule("gather")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    base = _in_memory(s, inputs[0])
    return Tensor.load(_picked(s, base, inputs[1:], op.attrs["key"], op.outputs[0].shape))


@rule("scatter_add")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    target, values = s.writable(op), inputs[1]
    _add_into(s, _picked(s, target, inputs[2:], op.attrs["key"], values.shape), values)
    return Tensor.load(target)


def _store_within(s: Scheduler, target: Ref, starts: Shape, value: Tensor) -> None:
    part = target.viewed(window(starts, value.shape))
    assert part is not None
    s.store(part, value)


@rule("concatenate")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    target, rank = s.target(op), op.outputs[0].ndim
    axis = op.attrs["axis"] % rank
    starts = itertools.accumulate((part.shape[axis] for part in inputs), initial=0)
    for part, start in zip(inputs, starts, strict=False):
        _store_within(s, target, replaced((0,) * rank, axis, start), part)
    return Tensor.load(target)


@rule("pad")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    target = s.target(op)
    s.store(target, _constant(inputs[0], op.attrs["value"]))
    _store_within(s, target, tuple(before for before, _ in op.attrs["widths"]), inputs[0])
    return Tensor.load(target)


@rule("iota")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    return Tensor.iota(op.attrs["length"])


@rule("size_value")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    return _size(op.attrs["size"])


@rule("uniform")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    """The op's own kernel, called on tensors, so that both paths draw the same numbers."""
    xp = SimpleNamespace(
        arange=lambda size, dtype: Tensor.iota(size).astype(dtype),
        uint32=lambda x: x.astype("uint32") if isinstance(x, Tensor) else x,
        float32=float,
    )
    assert op.definition.kernel is not None
    result: Tensor = op.definition.kernel(xp, **op.attrs, counter=s.counter())
    return result


def _reduce(s: Scheduler, how: str, x: Tensor, axis: Any, target: Ref | None = None) -> Tensor:
    """A reduction that keeps its axes, as 1."""
    axes, shape = axes_of(axis, len(x.shape)), reduced(x.shape, axis, keepdims=True)
    kept = target.viewed(reshaped(shape)) if target else None
    kept = kept or s.place(x.dtype, shape, s.layout(x))
    s.add(Reduce(x.shape, how, x.expr, axes, kept._replace(shape=x.shape)))
    return Tensor.load(kept)


_JOINS = {"reduce_sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


@rule(*_JOINS)
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    (output,) = op.outputs
    x = inputs[0].astype(output.dtype)
    return _reduce(s, _JOINS[op.type], x, op.attrs["axis"], s.homes.get(output)).reshape(
        output.shape
    )


@rule("finite_peak")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    peak = _reduce(s, "maximum", inputs[0], op.attrs["axis"])
    finite = combine("less", BOOL, combine("abs", peak.dtype, peak), _constant(peak, math.inf))
    return combine("keep", peak.dtype, finite, peak)


@rule("argmax", "argmin")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    x, axis = s.cheap(inputs[0]), op.attrs["axis"]
    extreme = _reduce(s, "maximum" if op.type == "argmax" else "minimum", x, axis)
    hit = combine(
        "logical_or", BOOL, combine("equal", BOOL, x, extreme), combine("not_equal", BOOL, x, x)
    )
    along = tuple(size if i in axes_of(axis, len(x.shape)) else 1 for i, size in enumerate(x.shape))
    places = Tensor.load(Ref(None, along, dense(along)))
    first = combine("where", INT64, hit, places, _constant(places, 2**62))
    return _reduce(s, "minimum", first, axis).reshape(op.outputs[0].shape)


@rule("matmul")
def _(s: Scheduler, op: Operator, inputs: list[Tensor]) -> Tensor:
    (a, b), (output,) = inputs, op.outputs
    a = a if len(a.shape) > 1 else a.reshape((1, *a.shape))
    b = b if len(b.shape) > 1 else b.reshape((*b.shape, 1))
    if len(b.shape) == 2 and len(a.shape) > 2:  # one large product, if the rows line up
        rows = (product(a.shape[:-1]), a.shape[-1])
        a = s.cheap(a)
        a = a.viewed(reshaped(rows), rows) or a
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    (rows_count, depth), columns = a.shape[-2:], b.shape[-1]
    shape, result = (*batch, rows_count, columns, depth), (*batch, rows_count, columns)
    if depth == 1:
        outer = combine("multiply", a.dtype, s.cheap(a), s.cheap(b))
        return s.viewed(outer, reshaped(output.shape), output.shape)
    left = _in_memory(s, a)
    right, panel_stride = _packed(s, b) if columns != 1 else (_in_memory(s, b), None)
    left = left._replace(
        shape=(*a.shape[:-1], 1, depth), strides=(*left.strides[:-1], 0, left.strides[-1])
    )
    right = right._replace(
        shape=(*b.shape[:-2], 1, columns, depth),
        strides=(*right.strides[:-2], 0, right.strides[-1], right.strides[-2]),
    )
    target = s.target(op)
    if columns == 1:  # a product with a vector fills no tile
        terms = combine("multiply", a.dtype, Tensor.load(left), Tensor.load(right))
        return _reduce(s, "add", terms, -1, target).reshape(output.shape)
    c = target.viewed(reshaped(result))
    whole = [spread(shape)(ref) for ref in (left, right)]
    assert c is not None and whole[0] is not None and whole[1] is not None
    s.add(
        Product(
            shape,
            whole[0],
            whole[1],
            c._replace(shape=shape, strides=(*c.strides, 0)),
            panel_stride,
        )
    )
    return Tensor.load(target)


def _packed(s: Scheduler, b: Tensor) -> tuple[Ref, Size | None]:
    """A product's right side. If every step of a loop reads it, it is laid out once, before."""
    level, width = s.level_of(b), s.panel(b.dtype)
    if level == len(s.levels) - 1:
        return _in_memory(s, b), None
    *lead, depth, columns = b.shape
    if lead or not isinstance(columns, int) or columns % width:
        copy = s.place(b.dtype, b.shape)
        s.store(copy, b, level)
        return copy, None
    shape = (depth, columns // width, width)
    panels = s.place(b.dtype, shape, [1, 0, 2])
    s.store(panels, b.reshape(shape), level)
    return panels._replace(shape=b.shape, strides=(panels.strides[0], 1)), depth * width
