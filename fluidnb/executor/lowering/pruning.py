"""Removing from a lowered program the ops, loop states and stacked values that nothing needs."""

from collections.abc import Iterable
from itertools import compress

from fluidnb.backward.paths import BlockOpDef, producer, value_sources
from fluidnb.control_flow import Loop, LoopDef
from fluidnb.control_flow.nesting import captured
from fluidnb.program import Block, Operator, Variable
from fluidnb.program.dims import Dim, names_in
from fluidnb.program.variable import Variables


def prune(top: Block) -> None:
    live = _Liveness(top)
    _sweep(top, live)
    top.inputs = [v for v in top.inputs if v in live.values]


class _Liveness:
    def __init__(self, top: Block) -> None:
        self.values: set[Variable] = set()
        self.ops: set[Operator] = set()
        every = list(top.walk())
        self._deciders: dict[tuple[Block, Dim], list[Operator]] = {}
        for op in every:
            for size in op.sizes_decided():
                self._deciders.setdefault((op.block, size), []).append(op)
        self._todo: list[Variable] = []
        self._need([*top.outputs, *(op.outputs[0] for op in every if op.type == "tap")])
        while self._todo:
            value = self._todo.pop()
            self._need(value_sources(value))
            if (maker := producer(value)) is not None and maker not in self.ops:
                self._keep(maker)

    def _need(self, values: Iterable[Variable]) -> None:
        for value in values:
            if value not in self.values:
                self.values.add(value)
                self._todo.append(value)

    def _keep(self, op: Operator | None) -> None:
        if op is None or op in self.ops:
            return
        self.ops.add(op)
        self._keep(op.block.owner)
        self._need(
            op.definition.controls(op) if isinstance(op.definition, BlockOpDef) else op.inputs
        )
        if self._deciders:
            for size in names_in((*op.attrs.values(), *(v.shape for v in op.outputs))):
                for block in op.block.lineage():
                    for decider in self._deciders.get((block, size), ()):
                        self._keep(decider)


def _sweep(block: Block, live: _Liveness) -> None:
    block.ops = [op for op in block.ops if op in live.ops]
    for op in block.ops:
        if not op.blocks:
            continue
        wanted = [v in live.values for v in op.outputs]
        if isinstance(op.definition, LoopDef):
            operands = _trim_loop(Loop(op), wanted, live.values)
        else:
            operands = [op.inputs[0]]
            for branch in op.blocks:
                branch.outputs = [*compress(branch.outputs, wanted)]
        op.outputs = Variables(compress(op.outputs, wanted))
        for inner in op.blocks:
            _sweep(inner, live)
        op.inputs = Variables([*operands, *captured(op.blocks)])


def _trim_loop(loop: Loop, wanted: list[bool], live: set[Variable]) -> list[Variable]:
    """Drop a loop's dead parts, and mark the finals of its live states as wanted."""
    op, count = loop.op, len(loop.states)
    for place in range(count):
        wanted[place] |= any(block.inputs[place] in live for block in op.blocks)
    fed = wanted[:count] + [v in live for v in loop.slices]
    for block in op.blocks:
        block.inputs = [*compress(block.inputs, fed)]
    loop.step.outputs = [*compress(loop.step.outputs, wanted)]
    op.attrs = op.attrs | {"states": sum(wanted[:count])}
    return [*compress(op.inputs, fed), *([] if loop.limit is None else [loop.limit])]
