"""Where a region's intermediate values lie in its one block of scratch memory."""

from collections.abc import Callable, Sequence

from fluidnb.executor.fusion.kernels import Kernel, Map, innermost
from fluidnb.executor.fusion.tensors import Buffer
from fluidnb.ops.shapes import product
from fluidnb.program import Size


def _scratch_buffers(kernel: Kernel) -> list[Buffer]:
    unread = {b for inner in innermost([kernel]) if isinstance(inner, Map) for b in inner.unread}
    found = dict.fromkeys(ref.buffer for ref in (*kernel.writes(), *kernel.reads()))
    return [b for b in found if b is not None and b.argument is None and b not in unread]


def place_buffers(
    kernels: Sequence[Kernel], size: Callable[[Size], int], line: int
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the total. Buffers that are never in use together share a place.

    All of a loop's are in use together, since threads may be at different points of it.
    Each starts on a multiple of `line` bytes.
    """
    touched = [*map(_scratch_buffers, kernels)]
    last = {buffer: place for place, group in enumerate(touched) for buffer in group}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    total = 0
    for place, group in enumerate(touched):
        for buffer in (b for b in group if b not in offsets):
            # The spare line also puts large buffers on different cache sets.
            length = (size(product(buffer.shape)) * buffer.dtype.itemsize // line + 1) * line
            start = 0
            for begin, end in sorted(live.values()):
                if begin - start >= length:
                    break
                start = end
            offsets[buffer], live[buffer] = start, (start, start + length)
            total = max(total, start + length)
        live = {buffer: span for buffer, span in live.items() if last[buffer] > place}
    return offsets, total
