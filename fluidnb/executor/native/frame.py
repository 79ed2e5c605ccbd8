"""What compiled code knows at run time, and how it finds it.

A call passes one tuple of NumPy arrays: (table, control, counter, scratch, *inputs, *outputs).
The table holds every size, stride and scratch offset, worked out in Python for the run's named
sizes. So the code is the same for every batch size and sequence length.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fluidnb.executor.fusion.tensors import Buffer
from fluidnb.executor.native.ir import BYTE, I64, POINTER, Function, Value
from fluidnb.program import Size

TABLE, CONTROL, COUNTER, SCRATCH, ARRAYS = range(5)
STOP = 0  # in the control array: set when an index is out of range, or on Ctrl-C


def array_data(arrays: Value, place: int) -> Value:
    """Where the elements are of an array in a Python tuple. Both follow their object's header."""
    array = arrays.at(BYTE, tuple.__basicsize__ + 8 * place).load(POINTER)
    return array.at(BYTE, object.__basicsize__).load(POINTER)


class Frame:
    """One function's view of the call. Each thing is fetched once, at the function's entry."""

    def __init__(self, function: Function, slots: dict[Any, int]) -> None:
        self.function, self._slots = function, slots
        self._fetched: dict[Hashable, Value] = {}
        self.times: dict[int, Value] = {}  # each open loop's time index, by depth

    def array(self, place: int) -> Value:
        if (key := ("array", place)) not in self._fetched:
            with self.function.at_entry():
                self._fetched[key] = array_data(self.function.arguments[0], place)
        return self._fetched[key]

    def _entry(self, key: Hashable) -> Value:
        if key not in self._fetched:
            table, slot = self.array(TABLE), self._slots.setdefault(key, len(self._slots))
            with self.function.at_entry():
                self._fetched[key] = table.at(I64, slot).load(I64)
        return self._fetched[key]

    def size(self, size: Size) -> Any:
        """A number if it is fixed, else a value."""
        return size if isinstance(size, int) else self._entry(size)

    def value(self, size: Size) -> Value:
        return self.function.matched(self.size(size))[0]

    def start_of(self, buffer: Buffer) -> Value:
        if buffer.argument is not None:
            return self.array(ARRAYS + buffer.argument)
        if (key := ("start", buffer)) not in self._fetched:
            scratch, offset = self.array(SCRATCH), self._entry(buffer)
            with self.function.at_entry():
                self._fetched[key] = scratch.at(BYTE, offset)
        return self._fetched[key]

    def is_stopped(self) -> Value:
        flag = self.function.emit(f"load atomic i64, {self.array(CONTROL)} monotonic, align 8", I64)
        return flag.differs(0)

    def stop(self) -> None:
        self.function.line(f"store atomic i64 1, {self.array(CONTROL)} monotonic, align 8")
