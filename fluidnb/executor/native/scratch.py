"""Memory for a compiled region's intermediate values: one block, planned ahead and reused."""

import numpy as np

from fluidnb.program import Array

LINE = 64  # bytes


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
            whole = np.empty(size + LINE, np.uint8)
            memory = whole[-whole.ctypes.data % LINE :][:size]
        return memory

    def give_back(self, memory: Array) -> None:
        self._spare.append(memory)
