"""Turning a region's primitives into kernels: what is stored, where, and in what layout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fluidnb.control_flow import Loop
from fluidnb.executor.fusion.kernels import Kernel, Map, Repeat, buffers
from fluidnb.executor.fusion.tensors import Buffer, Ref, Tensor, View, dense
from fluidnb.program import DType, Operator, Shape, Size, Variable
from fluidnb.program.dims import evaluate

_HEAVIEST = 64  # ops in one expression

Rule = Callable[["Scheduler", Operator, list[Tensor]], Tensor]


class Scheduler:
    def __init__(
        self,
        rules: Mapping[str, Rule],
        sizes: Mapping[str, int],
        panel: Callable[[DType], int],
        outer_loops: int,
    ) -> None:
        """`sizes` guide layouts, which stay right for any. `panel` is a product's tile width."""
        self._rules, self.panel, self._outer_loops = rules, panel, outer_loops
        self._typical = {name: max(size, 2) for name, size in sizes.items()}
        self.levels: list[list[Kernel]] = [[]]  # the region's kernels, then each open loop's
        self.guards: list[Size] = []  # each must not be negative, or the run is left to NumPy
        self.values: dict[Variable, Tensor] = {}
        self.homes: dict[Variable, Ref] = {}  # where a value must end up
        self.uses: Counter[Variable] = Counter()
        self._depths: dict[Buffer, int] = {}  # the loops around the kernels that write each
        self._own: set[Variable] = set()  # in memory that nothing else looks at
        self._credits: dict[Tensor, dict[Operator, None]] = {}
        self._credit: dict[Operator, None] = {}

    def typical(self, size: Size) -> int:
        return int(evaluate(size, self._typical))

    def counter(self) -> list[Tensor]:
        """The (seed, run, *steps) that decide random numbers. The caller gives the first ones."""
        word = np.dtype("uint64")
        given = [Tensor.of("counter", word, i) for i in range(2 + self._outer_loops)]
        return given + [Tensor.of("time", word, depth) for depth in range(len(self.levels) - 1)]

    def run(self, ops: Sequence[Operator], results: Sequence[Variable]) -> None:
        self.uses.update([*(v for op in ops for v in op.inputs), *results])
        for op in reversed(ops):  # what is added into in place starts out in the result's home
            if op.type in ("slice_add", "scatter_add") and op.outputs[0] in self.homes:
                base = op.inputs[0]
                is_new = base.block is op.block and base.op is not None and not base.op.blocks
                if is_new and self.uses[base] == 1:
                    self.homes.setdefault(base, self.homes[op.outputs[0]])
        for op in ops:
            inputs = [self.read(v) for v in op.inputs]
            self._credit = {o: None for t in inputs for o in self._credits.get(t, ())}
            self._credit[op] = None
            if op.blocks:
                self._loop(Loop(op))
                continue
            (output,) = op.outputs
            value = self._rules["elementwise" if op.definition.elementwise else op.type](
                self, op, inputs
            )
            shared = value.expr.weight and (self.uses[output] > 1 or value.expr.weight > _HEAVIEST)
            if output in self.homes or shared:
                value = self.stored(value, self.homes.get(output))
            if value.stored and not op.definition.view:
                self._own.add(output)
            self._credits[value] = {} if value.stored else self._credit
            self.values[output] = value

    def read(self, variable: Variable) -> Tensor:
        if variable not in self.values:
            return Tensor.of("constant", variable.dtype, variable.value)
        return self.values[variable]

    def add(self, kernel: Kernel, level: int = -1) -> None:
        kernel.ops = dict(self._credit)
        self.levels[level].append(kernel)
        for buffer in buffers(kernel.writes()) if not isinstance(kernel, Repeat) else ():
            self._depths[buffer] = max(self._depths.get(buffer, 0), level % len(self.levels))

    def layout(self, value: Tensor) -> list[int]:
        """The order of axes in which the value is best written: that in which it is read."""
        axes = range(len(value.shape))

        def spans(ref: Ref) -> int:
            return sum(stride != 0 for stride in ref.strides)

        ref = max(
            (r for r in value.expr.refs() if r.buffer and not r.indirect), key=spans, default=None
        )
        if ref is None or spans(ref) < sum(size != 1 for size in value.shape):
            return list(axes)
        return sorted(axes, key=lambda axis: -abs(self.typical(ref.strides[axis])))

    def place(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Ref:
        return Buffer(dtype, shape, dense(shape, order)).whole()

    def target(self, op: Operator, order: Sequence[int] | None = None) -> Ref:
        """Where an op's result goes."""
        (output,) = op.outputs
        return self.homes.get(output) or self.place(output.dtype, output.shape, order)

    def store(self, target: Ref, value: Tensor, level: int = -1) -> None:
        if value.stored != target:
            self.add(Map(target.shape, [(target, value.broadcast_to(target.shape).expr)]), level)

    def stored(self, value: Tensor, target: Ref | None = None, level: int = -1) -> Tensor:
        """The value in memory: at `target` if one is given, else anywhere."""
        if target is None and value.stored:
            return value
        target = target or self.place(value.dtype, value.shape, self.layout(value))
        self.store(target, value, level)
        return Tensor.load(target)

    def cheap(self, value: Tensor) -> Tensor:
        """The value in a form that costs nothing to read many times."""
        return self.stored(value) if value.expr.weight else value

    def viewed(self, value: Tensor, view: View, shape: Shape) -> Tensor:
        if (result := value.viewed(view, shape)) is not None:
            return result
        return self.stored(value, self.place(value.dtype, value.shape)).seen_as(view, shape)

    def writable(self, op: Operator) -> Ref:
        """Memory that holds an op's first input, and that the op may add into."""
        base, home = op.inputs[0], self.homes.get(op.outputs[0])
        value = self.read(base)
        if base in self._own and base.block is op.block and self.uses[base] == 1 and value.stored:
            return value.stored
        target = home or self.place(base.dtype, base.shape)
        self.store(target, value)
        return target

    def level_of(self, value: Tensor) -> int:
        """The outermost open level at which a value is already what it is here."""
        refs = value.expr.refs()
        stepped = [depth + 1 for ref in refs for depth, _ in ref.steps]
        stepped += [node.leaf + 1 for node in value.expr.nodes() if node.op == "time"]
        return min(
            max([0, *stepped, *(self._depths.get(b, 0) for b in buffers(refs))]),
            len(self.levels) - 1,
        )

    def _loop(self, loop: Loop) -> None:
        depth, credit = len(self.levels) - 1, self._credit
        for variable in loop.op.inputs[len(loop.states) :]:
            self.values[variable] = self.cheap(self.read(variable))
        states = []
        for state, initial, final in zip(loop.states, loop.initial, loop.finals, strict=True):
            ref = self.homes.get(final) or self.place(state.dtype, state.shape)
            assert ref.buffer is not None
            ref.buffer.lasting = True
            self.values[state] = self.values[final] = self.stored(self.read(initial), ref)
            self._depths[ref.buffer] = depth + 1
            self._own.add(state)
            states.append(ref)
        for piece, sequence in zip(loop.slices, loop.sequences, strict=True):
            self.values[piece] = self._at_step(self.read(sequence), depth)
        copies = self._prepare_stacks(loop, depth)
        limit = None if loop.limit is None else self.stored(self.read(loop.limit)).stored
        self.levels.append([])
        # A state's old value goes to its stack first, since the step may add into it in place.
        for result, slot in copies:
            if result.op is None or result.block is not loop.step:
                self.store(slot, self.read(result))
        self.run(loop.step.ops, loop.step.outputs)
        self._credit = credit
        for result, slot in copies:
            if result.op is not None and result.block is loop.step:
                self.store(slot, self.read(result))
        self._advance(states, [self.read(v) for v in loop.next_states])
        self.add(Repeat(depth, loop.length, limit, loop.reverse, self.levels.pop()))

    def _at_step(self, sequence: Tensor, depth: int) -> Tensor:
        piece = sequence.expr
        if piece.op == "load":
            return Tensor.load(piece.leaf.at_step(depth))
        return Tensor(piece, sequence.shape[1:])

    def _prepare_stacks(self, loop: Loop, depth: int) -> list[tuple[Variable, Ref]]:
        """Give each result a place in its stack. One that the step computes is put right there."""
        copies: list[tuple[Variable, Ref]] = []
        shared: dict[Variable, Tensor] = {}
        pairs = sorted(
            zip(loop.results, loop.stacks, strict=True), key=lambda p: p[1] not in self.homes
        )
        for result, stack in pairs:
            if result in shared and stack not in self.homes:
                self.values[stack] = shared[result]
                continue
            ref = self.homes.get(stack) or self.place(stack.dtype, stack.shape)
            if loop.limit is not None:
                self.store(ref, Tensor.of("constant", stack.dtype, 0))
            self.values[stack] = shared[result] = Tensor.load(ref)
            if result.block is loop.step and result.op is not None:
                self.homes.setdefault(result, ref.at_step(depth))
            copies.append((result, ref.at_step(depth)))
        return copies

    def _advance(self, states: Sequence[Ref], following: Sequence[Tensor]) -> None:
        """Set all states at once: none may be written while another still has to read it."""
        written: Any = buffers(states)

        def is_safe(state: Ref, value: Tensor) -> bool:
            return all(ref == state or ref.buffer not in written for ref in value.expr.refs())

        pairs = list(zip(states, following, strict=True))
        ready = [
            v if is_safe(s, v) else self.stored(v, self.place(v.dtype, v.shape)) for s, v in pairs
        ]
        for state, value in zip(states, ready, strict=True):
            self.store(state, value)
