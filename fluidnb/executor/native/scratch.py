"""Memory for a compiled region's intermediate values: one block, planned ahead and reused."""

from collections.abc import Callable, Sequence

import numpy as np

from fluidnb.executor.fusion.kernels import Kernel, Map, innermost
from fluidnb.executor.fusion.tensors import Buffer
from fluidnb.ops.shapes import product
from fluidnb.program import Array, Size

_LINE = 64  # bytes


class Scratch:
    """Blocks that are kept between runs, for all of a plan's regions. A run takes one at a time."""

    def __init__(self) -> None:
        self._spare: list[Array] = []

    def take(self, size: int) -> Array:
        try:
            memory = self._spare.pop()
        except IndexError:  # on a first run, or while another thread has it
            memory = np.empty(0, np.uint8)
        if memory.size < size:
            del memory
            whole = np.empty(size + _LINE, np.uint8)
            memory = whole[-whole.ctypes.data % _LINE :][:size]
        return memory

    def give_back(self, memory: Array) -> None:
        self._spare.append(memory)


def _scratch_buffers(kernel: Kernel) -> list[Buffer]:
    unread = {b for inner in innermost([kernel]) if isinstance(inner, Map) for b in inner.unread}
    found = dict.fromkeys(ref.buffer for ref in (*kernel.writes(), *kernel.reads()))
    return [b for b in found if b is not None and b.argument is None and b not in unread]


def place_buffers(
    kernels: Sequence[Kernel], size: Callable[[Size], int]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the total. Buffers that are never in use together share a place.

    All of a loop's are in use together, since threads may be at different points of it.
    """
    touched = [*map(_scratch_buffers, kernels)]
    last = {buffer: place for place, group in enumerate(touched) for buffer in group}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    total = 0
    for place, group in enumerate(touched):
        for buffer in (b for b in group if b not in offsets):
            # The spare line also puts large buffers on different cache sets.
            length = (size(product(buffer.shape)) * buffer.dtype.itemsize // _LINE + 1) * _LINE
            start = 0
            for begin, end in sorted(live.values()):
                if begin - start >= length:
                    break
                start = end
            offsets[buffer], live[buffer] = start, (start, start + length)
            total = max(total, start + length)
        live = {buffer: span for buffer, span in live.items() if last[buffer] > place}
    return offsets, total
