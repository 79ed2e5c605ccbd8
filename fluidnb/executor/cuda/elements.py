"""One element of a kernel in CUDA C: where its operands lie, and the statements that compute it.

A kernel's first argument is a table in device memory: (stop flag, scratch address, *addresses of
the inputs and outputs, *random counter, *sizes and offsets). So its code, and a graph of its
launches, serve every run whatever its addresses. The source holds only generated names and
numbers, never a user's text.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidnb.executor.fusion.tensors import Buffer, Expr, Ref
from fluidnb.program import DType, Size

STOP, SCRATCH, ARRAYS = range(3)

_C_TYPES = {"f4": "float", "f8": "double", "i4": "int", "i8": "long long", "b1": "bool"}
_C_TYPES |= {"u4": "unsigned", "u8": "unsigned long long"}


def c_type(dtype: DType) -> str:
    return _C_TYPES[dtype.str[1:]]


def literal(value: Any, dtype: DType) -> str:
    """A number, exactly as NumPy rounds it to this dtype."""
    with np.errstate(over="ignore"):
        number = np.array(value, dtype).item()
    if dtype.kind != "f":
        text = f"{number % 2**64}ull"
    elif math.isfinite(number):
        text = number.hex()
    else:
        text = f"__longlong_as_double({np.float64(number).view('int64')}ll)"
    return f"({c_type(dtype)}){text}"


class Table:
    """The slots of a region's table. After the run's own part, each has a size, or a buffer."""

    def __init__(self, arrays: int, counters: int) -> None:
        self.counter = ARRAYS + arrays
        self.head = self.counter + counters
        self.slots: dict[Any, int] = {}

    def entry(self, key: Hashable) -> str:
        return f"table[{self.slots.setdefault(key, self.head + len(self.slots))}]"


class Frame:
    """One task's view of the table. Each thing is fetched once, in `declarations`."""

    def __init__(self, table: Table) -> None:
        self.table, self._numbers = table, itertools.count()
        self.declarations: list[str] = []
        self._names: dict[Hashable, str] = {}

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _declared(self, key: Hashable, type: str, stem: str, value: str) -> str:
        if key not in self._names:
            self._names[key] = self.fresh(stem)
            self.declarations.append(f"{type} const {self._names[key]} = ({type})({value});")
        return self._names[key]

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return self._declared(size, "Index", "n", self.table.entry(size))

    def start_of(self, buffer: Buffer) -> str:
        if buffer.argument is None:
            address = f"table[{SCRATCH}] + {self.table.entry(buffer)}"
        else:
            address = f"table[{ARRAYS + buffer.argument}]"
        return self._declared(buffer, f"{c_type(buffer.dtype)}*", "p", address)


class Axis(NamedTuple):
    """One axis of a kernel, or several that lie evenly in memory."""

    length: str
    axis: int  # the one whose strides it steps by
    first: str = "0"


def count_of(axes: Sequence[Axis]) -> str:
    return " * ".join(f"Index({axis.length})" for axis in axes) or "Index(1)"


class Element:
    """Statements for one element. What it has loaded, computed or stored, it does not repeat."""

    def __init__(self, frame: Frame, *places: tuple[str, Sequence[Axis]]) -> None:
        """Each place is a flat index, and the axes that it counts through."""
        self.frame, self.lines = frame, list[str]()
        self.indices: dict[int, str] = {}
        self._known: dict[Any, str] = {}
        for flat, axes in places:
            for place, (length, axis, first) in reversed([*enumerate(axes)]):
                index = f"{flat} % {length}" if place else flat
                index += "" if first == "0" else f" + {first}"
                self.indices[axis] = self._named("Index", index)
                flat = f"{flat} / {length}"

    def _named(self, type: str, value: str) -> str:
        name = self.frame.fresh("v")
        self.lines.append(f"const {type} {name} = {value};")
        return name

    def _offset(self, ref: Ref) -> str:
        size = self.frame.size
        steps = [(f"t{depth}", stride) for depth, stride in ref.steps]
        steps += [(index, ref.strides[axis]) for axis, index in self.indices.items()]
        terms = [
            i if stride == 1 else f"{i} * {size(stride)}" for i, stride in steps if stride != 0
        ]
        terms += [size(ref.offset)] if ref.offset != 0 else []
        terms += [self.load(ref.indirect)] if ref.indirect else []
        return " + ".join(terms) or "0"

    def place(self, ref: Ref) -> str:
        assert ref.buffer is not None
        return f"{self.frame.start_of(ref.buffer)}[{self._offset(ref)}]"

    def load(self, ref: Ref) -> str:
        if ref not in self._known:
            if ref.buffer is None:
                self._known[ref] = self._named("long long", self._offset(ref))
            else:
                self._known[ref] = self._named(c_type(ref.buffer.dtype), self.place(ref))
        return self._known[ref]

    def value(self, expr: Expr) -> str:
        if expr.op == "load":
            return self.load(expr.leaf)
        if expr not in self._known:
            text = self._compute(expr, [self.value(arg) for arg in expr.args])
            self._known[expr] = self._named(c_type(expr.dtype), text)
        return self._known[expr]

    def _compute(self, expr: Expr, args: list[str]) -> str:
        match expr.op:
            case "constant":
                return literal(expr.leaf, expr.dtype)
            case "size" if isinstance(expr.leaf, int):
                return literal(expr.leaf, expr.dtype)
            case "size":
                return self.frame.table.entry(expr.leaf)
            case "counter":
                return f"table[{self.frame.table.counter + expr.leaf}]"
            case "time":
                return f"t{expr.leaf}"
            case "cast":
                return f"({c_type(expr.dtype)}){args[0]}"
            case "checked":
                return f"checked(table + {STOP}, {', '.join(args)})"
        return f"op_{expr.op}({', '.join(args)})"

    def assign(self, ref: Ref, expr: Expr) -> str:
        """The value that is to be stored at `ref`. From now on, a load of `ref` gives it."""
        self._known[ref] = self.value(expr)
        return self._known[ref]

    def take_lines(self) -> list[str]:
        lines, self.lines = self.lines, []
        return lines
