"""How threads share a kernel. No sum is ever split, so results do not depend on their number."""

from collections.abc import Callable

from fluidnb.executor.fusion.kernels import Kernel, Map, Product, Reduce, Repeat, buffers, innermost
from fluidnb.executor.fusion.tensors import Buffer, Ref
from fluidnb.program import Size


def choose_split(kernel: Kernel, typical: Callable[[Size], int]) -> None:
    if isinstance(kernel, Repeat):
        split_rows(kernel, typical)
        return
    (target, *_), free = kernel.writes(), _free_axes(kernel)
    if isinstance(kernel, Product):
        *batch, rows, columns, _ = map(typical, kernel.shape)
        free = [axis for axis in free if axis < len(batch) and batch[axis] >= 4]
        free += [len(batch) + (columns > 2 * rows)]
    else:
        free.sort(
            key=lambda axis: (typical(kernel.shape[axis]) < 8, -abs(typical(target.strides[axis])))
        )
    kernel.split = free[0] if free else None


def _free_axes(kernel: Map | Reduce | Product) -> list[int]:
    """The axes along which no two iterations write the same element."""
    writes = kernel.writes()
    return [
        axis
        for axis in range(len(kernel.shape))
        if all(
            ref.strides[axis] != 0 and not (ref.indirect and ref.indirect.strides[axis])
            for ref in writes
        )
    ]


def split_rows(loop: Repeat, typical: Callable[[Size], int]) -> None:
    """Give threads whole rows through all steps, if no kernel lets one row see another."""
    written = buffers(loop.writes())
    kernels = list(innermost(loop.body))
    rows: dict[Buffer, tuple[Size, Size]] = {}  # each buffer's (row count, row stride)
    for ref in loop.writes():
        assert ref.buffer is not None
        buffer, times = ref.buffer, {stride for _, stride in ref.steps}
        pairs = zip(buffer.shape, buffer.strides, strict=True)
        if not (within_step := [(n, s) for n, s in pairs if s != 0 and s not in times]):
            return
        rows[buffer] = max(within_step, key=lambda axis: typical(axis[1]))

    def is_row_axis(ref: Ref, axis: int) -> bool:
        assert ref.buffer is not None
        return (ref.shape[axis], ref.strides[axis]) == rows[ref.buffer] and not ref.indirect

    splits = []
    for kernel in kernels:
        refs = [ref for ref in (*kernel.reads(), *kernel.writes()) if ref.buffer in written]
        # A product's columns are shared in whole panels, which would not match the rows.
        columns = len(kernel.shape) - 2 if isinstance(kernel, Product) else None
        axes = [axis for axis in _free_axes(kernel) if axis != columns]
        splits.append(next((a for a in axes if all(is_row_axis(r, a) for r in refs)), None))
    inner_limits = any(isinstance(k, Repeat) and k.limit for k in loop.body)
    if len({count for count, _ in rows.values()}) == 1 and None not in splits and not inner_limits:
        loop.rows = next(iter(rows.values()))[0]
        for kernel, axis in zip(kernels, splits, strict=True):
            kernel.split = axis
