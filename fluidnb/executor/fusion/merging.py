"""Joining neighbouring maps of one shape, so that their values stay in registers."""

from collections import Counter
from collections.abc import Sequence

from fluidnb.executor.fusion.kernels import Kernel, Map, Repeat, buffers, innermost
from fluidnb.executor.fusion.tensors import Buffer

_LOOK_BACK = 12
_MOST_REFS = 40


def merge_maps(kernels: Sequence[Kernel]) -> list[Kernel]:
    merged = _merged(kernels)
    touching: Counter[Buffer] = Counter()
    for kernel in innermost(merged):
        touching.update(buffers(kernel.reads()) | buffers(kernel.writes()))
    touching.update(buffers([k.limit for k in _repeats(merged) if k.limit]))
    for kernel in innermost(merged):
        if isinstance(kernel, Map):
            kernel.unread = {
                buffer
                for buffer in buffers(kernel.writes())
                if touching[buffer] == 1 and buffer.argument is None and not buffer.lasting
            }
    return merged


def _repeats(kernels: Sequence[Kernel]) -> list[Repeat]:
    found = [kernel for kernel in kernels if isinstance(kernel, Repeat)]
    return found + [inner for kernel in found for inner in _repeats(kernel.body)]


def _merged(kernels: Sequence[Kernel]) -> list[Kernel]:
    done: list[Kernel] = []
    for kernel in kernels:
        if isinstance(kernel, Repeat):
            kernel.body = _merged(kernel.body)
        if not isinstance(kernel, Map) or not _absorbed(kernel, done[-_LOOK_BACK:]):
            done.append(kernel)
    return done


def _absorbed(new: Map, earlier: Sequence[Kernel]) -> bool:
    reads, writes = buffers(new.reads()), buffers(new.writes())
    for kernel in reversed(earlier):
        if isinstance(kernel, Map) and _can_join(kernel, new):
            kernel.stores += new.stores
            kernel.ops |= new.ops
            return True
        written = buffers(kernel.writes())
        if written & (reads | writes) or writes & buffers(kernel.reads()):
            break
    return False


def _can_join(a: Map, b: Map) -> bool:
    if a.shape != b.shape:
        return False
    reads, writes = a.reads() + b.reads(), a.writes() + b.writes()
    if len({*reads, *writes}) > _MOST_REFS or any(ref.indirect for ref in writes):
        return False
    if buffers([ref.indirect for ref in reads if ref.indirect]) & buffers(writes):
        return False  # offsets are read from memory, ahead of the elements that they lead to
    # Unrelated work gains nothing, and layouts that differ would spoil each other's order.
    shares = (buffers(a.reads()) | buffers(a.writes())) & (buffers(b.reads()) | buffers(b.writes()))
    inner = {next((i for i, s in enumerate(ref.strides) if s == 1), None) for ref in writes}
    if len(inner - {None}) > 1 or (a.shape and not shares):
        return False
    # An element may depend only on the same element. Writes alone are to separate parts.
    return all(
        len({ref for ref in (*reads, *writes) if ref.buffer is buffer}) == 1
        for buffer in buffers(reads) & buffers(writes)
    )
