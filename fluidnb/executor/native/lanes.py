"""The innermost loop's body: an expression's value, for one vector of elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fluidnb.executor.fusion.tensors import Expr, Ref
from fluidnb.executor.native.frame import COUNTER, Frame
from fluidnb.executor.native.functions import FUNCTIONS
from fluidnb.executor.native.ir import I64, Kind, Value
from fluidnb.program import Size


class Axis(NamedTuple):
    """One loop of a nest: one axis of a kernel, or several that lie evenly in memory."""

    start: Any
    stop: Any
    granule: int  # the loop's length is a multiple of this
    strides: dict[Ref, Size]
    reduced: bool
    typical: int  # its length, at the sizes that guide choices


Indices = dict[int, tuple[Axis, Value]]  # the open loops around the innermost, by `id(axis)`


def offset_of(frame: Frame, ref: Ref, indices: Indices) -> Any:
    """Where a ref stands at these indices, in elements: a number or a value."""
    offset = frame.size(ref.offset)
    terms = [(frame.times[depth], stride) for depth, stride in ref.steps]
    for index, stride in (*terms, *((i, axis.strides[ref]) for axis, i in indices.values())):
        if stride != 0:
            term = index if stride == 1 else index * frame.size(stride)
            offset = term if isinstance(offset, int) and offset == 0 else term + offset
    return offset


class Row:
    """One pass of the innermost loop. What does not change along it is worked out before."""

    def __init__(
        self,
        frame: Frame,
        indices: Indices,
        axis: Axis | None,
        lanes: int,
        exprs: Sequence[Expr],
        writes: Sequence[Ref],
    ) -> None:
        self.frame, self.lanes = frame, lanes
        self.stride: Callable[[Ref], Size] = axis.strides.__getitem__ if axis else lambda ref: 0
        nodes = [node for expr in exprs for node in expr.nodes()]
        refs = [*(node.leaf for node in nodes if node.op == "load"), *writes]
        refs += [ref.indirect for ref in refs if ref.indirect]
        self.offsets = {ref: offset_of(frame, ref, indices) for ref in dict.fromkeys(refs)}
        self.fixed: dict[Any, Value] = {}
        before, written = Lanes(self, 0, None), set(writes)
        for node in nodes:
            ref = node.leaf if node.op == "load" else None
            moves = ref and (
                ref in written
                or self.stride(ref) != 0
                or (ref.indirect and self.stride(ref.indirect) != 0)
            )
            if not moves and all(arg in self.fixed for arg in node.args):
                self.fixed[node] = before.value(node)

    def at(self, index: Any, mask: Value | None) -> Lanes:
        return Lanes(self, index, mask)


class Lanes:
    """The elements at one index of the innermost loop."""

    def __init__(self, row: Row, index: Any, mask: Value | None) -> None:
        self.row, self.index, self.mask = row, index, mask
        self.frame, self.f = row.frame, row.frame.function
        self._known: dict[Any, Value] = dict(row.fixed)

    def value(self, expr: Expr) -> Value:
        key = expr.leaf if expr.op == "load" else expr
        if (value := self._known.get(expr) or self._known.get(key)) is None:
            value = self._known[key] = self._compute(expr, [self.value(arg) for arg in expr.args])
        return value

    def _compute(self, expr: Expr, args: list[Value]) -> Value:
        kind = Kind.of(expr.dtype)
        match expr.op:
            case "load":
                return self._load(expr.leaf)
            case "constant":
                return self.f.constant(kind, expr.leaf)
            case "size":
                return self.frame.value(expr.leaf)
            case "counter":
                return self.frame.array(COUNTER).at(kind, expr.leaf).load(kind)
            case "time":
                return self.frame.times[expr.leaf].to(kind)
            case "cast":
                return args[0].to(kind)
            case "checked":
                return self._checked(*args)
        return FUNCTIONS[expr.op](*args)

    def _checked(self, index: Value, low: Value, size: Value) -> Value:
        wrong = (index < low) | (index >= size)
        seen = wrong & self.mask if self.mask and wrong.lanes > 1 else wrong
        with self.f.when(seen.any()):
            self.frame.stop()
        return wrong.select(0, (index < 0).select(index + size, index))

    def _address(self, ref: Ref) -> tuple[Any, int]:
        """An offset for each lane, or for the first of `count` neighbouring elements."""
        row, stride = self.row, self.row.stride(ref)
        offset = row.offsets[ref]
        if ref.indirect is not None:
            offset = self._load(ref.indirect) + offset
        if stride == 0:
            return offset, 1
        step = self.frame.size(stride)
        offset = offset + (self.index if stride == 1 else self.index * step)
        is_spread = isinstance(offset, Value) and offset.lanes > 1
        if row.lanes == 1 or (stride == 1 and ref.buffer is not None and not is_spread):
            return offset, row.lanes
        return self.f.lanes_counted(I64, row.lanes) * step + offset, row.lanes

    def _load(self, ref: Ref) -> Value:
        offset, count = self._address(ref)
        if ref.buffer is None:
            return self.f.matched(offset)[0]
        kind = Kind.of(ref.buffer.dtype)
        pointer = self.frame.start_of(ref.buffer).at(kind, offset)
        return pointer.load(kind, max(count, pointer.lanes), self.mask)

    def store(self, ref: Ref, value: Value, keep: bool = True) -> None:
        assert ref.buffer is not None
        self._known[ref] = value
        if keep:
            offset, count = self._address(ref)
            pointer = self.frame.start_of(ref.buffer).at(value.kind, offset)
            pointer.store(value.widened(count), self.mask)
