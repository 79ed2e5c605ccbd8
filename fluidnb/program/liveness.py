"""Which of a block's ops some variables depend on."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from fluidnb.program.block import Operator
from fluidnb.program.dims import Dim, names_in
from fluidnb.program.variable import Variable


def sizes_read(op: Operator) -> Iterator[Dim]:
    """The named sizes in an op's attributes, and in those of the ops inside it."""
    if op.attrs:
        yield from names_in(tuple(op.attrs.values()))
    for block in (op.body.block,) if op.body else op.blocks:
        for inner in block.ops:
            yield from sizes_read(inner)


def live_ops(
    ops: Sequence[Operator], results: Iterable[Variable], given: Collection[Variable] = ()
) -> list[Operator]:
    """The ops that compute `results`, in order, if the variables in `given` need no computing."""
    needed = {v for v in results if v not in given}
    deciders = {op: decided for op in ops if (decided := op.sizes_decided())}
    sizes: set[Dim] = set()
    live = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs) or not sizes.isdisjoint(deciders.get(op, ())):
            live.append(op)
            needed.update([v for v in op.inputs if v not in given] if given else op.inputs)
            if deciders:
                sizes.update(sizes_read(op), names_in(tuple(v.shape for v in op.outputs)))
    return live[::-1]
