"""Memory that compiled code keeps between runs, since fresh pages cost more than filling them."""

import math
import weakref
from collections import deque

import numpy as np

from fluidnb.program import Array, DType

LINE = 64  # bytes


class Scratch:
    """Blocks that are used again. A run takes one at a time."""

    def __init__(self, most_spare: int | None = None) -> None:
        self._spare: deque[Array] = deque(maxlen=most_spare)

    def take(self, size: int) -> Array:
        try:
            memory = self._spare.pop()
        except IndexError:  # on a first run, or while another thread has it
            memory = np.empty(0, np.uint8)
        if memory.size < size:
            del memory
            whole = np.empty(size + LINE, np.uint8)
            memory = whole[-whole.ctypes.data % LINE :][:size]
        return memory

    def give_back(self, memory: Array) -> None:
        self._spare.append(memory)

    def lend(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array whose memory comes back once it, and every view of it, is gone."""
        count = math.prod(shape)
        memory = self.take(count * dtype.itemsize)
        # NumPy makes this the base of all its views, because what lies under it is no array.
        flat = np.frombuffer(memory.data, dtype, count)
        weakref.finalize(flat, self.give_back, memory).atexit = False
        return flat.reshape(shape)
