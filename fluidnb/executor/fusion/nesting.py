"""The loops that go through a kernel's elements: their order, and which axes make one loop."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from fluidnb.executor.fusion.kernels import Map, Product, Reduce
from fluidnb.executor.fusion.tensors import Ref
from fluidnb.program import DType, Size


def leading_ref(kernel: Map | Reduce | Product) -> Ref:
    """The array whose order in memory the loops should follow."""
    if isinstance(kernel, Reduce) or kernel.writes()[0].indirect:
        candidates = kernel.reads() or kernel.writes()
        return max(candidates, key=lambda ref: sum(s != 0 for s in ref.strides))
    unread = kernel.unread if isinstance(kernel, Map) else ()
    return next((ref for ref in kernel.writes() if ref.buffer not in unread), kernel.writes()[0])


def group_axes(
    kernel: Map | Reduce | Product,
    axes: Iterable[int],
    typical: Callable[[Size], int],
    split: int | None = None,
) -> list[list[int]]:
    """These axes as loops, outermost first. Axes that lie evenly in every array make one loop.

    The axis `split` starts a loop, so that a range of it is a range of that loop.
    """
    refs, lead = list(dict.fromkeys((*kernel.reads(), *kernel.writes()))), leading_ref(kernel)
    summed = () if isinstance(kernel, Map) else kernel.axes
    strides = lead.indirect.strides if lead.indirect else lead.strides
    order = sorted(
        (axis for axis in axes if kernel.shape[axis] != 1),
        key=lambda axis: -(abs(typical(lead.strides[axis])) or 1e18 + typical(strides[axis])),
    )

    def continues(outer: int, inner: int) -> bool:
        size = kernel.shape[inner]
        even = all(ref.strides[outer] == ref.strides[inner] * size for ref in refs)
        return even and (outer in summed) == (inner in summed) and inner != split

    groups: list[list[int]] = []
    for axis in order:
        if groups and continues(groups[-1][-1], axis):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def identity_of(op: str, dtype: DType) -> float:
    """What a reduction starts from."""
    if op in ("add", "multiply"):
        return op == "multiply"
    if dtype.kind == "b":
        return op == "minimum"
    low, high = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if op == "maximum" else high
