"""Moving out of a loop what its recurrence does not need.

A product of each step's input with a weight becomes one product before the loop. A weight's
gradient, which the steps would add up, becomes one product after it. This only adds ops: what
they replace is left for pruning.
"""

from collections import Counter
from collections.abc import Sequence

from fluidnb import ops
from fluidnb.control_flow import Loop
from fluidnb.control_flow.nesting import captured
from fluidnb.executor.lowering.batching import batched, can_batch, reshaped, transposed
from fluidnb.executor.lowering.builder import Builder
from fluidnb.ops.shapes import axes_of, product
from fluidnb.program import Operator, Type, Variable
from fluidnb.program.copying import substitute
from fluidnb.program.dims import names_in
from fluidnb.program.types import BOOL, INT64
from fluidnb.program.variable import Variables
from fluidnb.registry import builtin_ops


def hoist(builder: Builder, op: Operator) -> list[Variable]:
    """What to use for the outputs of a loop that has just been added to its block."""
    loop, outputs = Loop(op), list(op.outputs)
    if loop.test is not None or any(inner.sizes_decided() for inner in loop.step.ops):
        return outputs
    mover = _Mover(builder, loop)
    outer = op.block.ops
    outer.pop()  # what goes before the loop is added first
    mover.move_products_before()
    outer.append(op)
    for place, (state, following) in enumerate(zip(loop.states, loop.next_states, strict=True)):
        if (terms := mover.terms_added(state, following)) is not None:
            outputs[place] = mover.total(loop.initial[place], terms)
    for place, result in enumerate(loop.results, len(loop.states)):
        if mover.is_better_after(result):
            outputs[place] = mover.over_time(result, sink=True)
    builder.origin = op.origin
    mover.finish()
    return outputs


class _Mover:
    def __init__(self, builder: Builder, loop: Loop) -> None:
        self.builder, self.loop, self.step = builder, loop, loop.step
        self.sequences = list(loop.sequences)
        self._over_time = dict(zip(loop.slices, loop.sequences, strict=True))
        self._uses = Counter([*(v for op in self.step.ops for v in op.inputs), *self.step.outputs])
        self._early = set(loop.slices)  # known for every step before the loop starts
        self._replaced: dict[Variable, Variable] = {}
        for op in self.step.ops:
            ready = all(v in self._early or v.block is not self.step for v in op.inputs)
            if ready and self._can_batch(op):
                self._early.update(op.outputs)

    def _varies(self, op: Operator) -> list[bool]:
        return [v.block is self.step for v in op.inputs]

    def _can_batch(self, op: Operator) -> bool:
        sizes = names_in(tuple(v.shape for v in (*op.inputs, *op.outputs)))
        return not any(size.is_unknown for size in sizes) and can_batch(op, self._varies(op))

    def _applies_weight(self, variable: Variable) -> bool:
        op = variable.op
        if op is None or op.type != "matmul" or variable.block is not self.step:
            return False
        return self._varies(op) == [True, False] and op.inputs[1].ndim == 2 and self._can_batch(op)

    def move_products_before(self) -> None:
        for op in self.step.ops:
            if (
                op.outputs
                and (value := op.outputs[0]) in self._early
                and self._applies_weight(value)
            ):
                self.sequences.append(self.over_time(value))
                piece = self._replaced[value] = self.step.add_input(value.name, value.type)
                self._over_time[piece] = self.sequences[-1]

    def over_time(self, value: Variable, sink: bool = False) -> Variable:
        """A step's value for all steps: computed outside if it can be, else stacked by the loop."""
        todo = [value]
        while todo:  # with no recursion, since a step can be long
            current = todo[-1]
            op = current.op
            if current in self._over_time:
                todo.pop()
            elif op is not None and self._is_outside(op, sink and current is value):
                varies = self._varies(op)
                inner = [v for v in op.inputs if v.block is self.step]
                if missing := [v for v in inner if v not in self._over_time]:
                    todo += missing
                    continue
                self.builder.origin = op.origin
                operands = [self._over_time.get(v, v) for v in op.inputs]
                moved = batched(self.builder, op, operands, varies, self.loop.length)
                self._over_time[current] = moved
            else:
                self._over_time[current] = self._stack(current)
        return self._over_time[value]

    def _is_outside(self, op: Operator, sink: bool) -> bool:
        is_view = op.definition.view and self._can_batch(op)
        return sink or is_view or op.outputs[0] in self._early

    def _stack(self, value: Variable) -> Variable:
        op = self.loop.op
        stack = Variable(
            op.block, op.type, Type((self.loop.length, *value.shape), value.dtype), "result"
        )
        stack.op = op
        op.outputs = Variables((*op.outputs, stack))
        self.step.outputs.append(value)
        return stack

    def is_better_after(self, result: Variable) -> bool:
        if self.loop.limit is not None:  # the loop leaves zeros past its limit
            return False
        if result in self._early:  # with a recurrence, one pass over time is kinder to the cache
            return not self._recurs() or self._applies_weight(result) or result.op is None
        return self._applies_weight(result) and self._uses[result] == 1

    def _recurs(self) -> bool:
        """Whether any result depends on a state."""
        return any(v.block is self.step and v not in self._early for v in self.loop.results)

    def terms_added(self, state: Variable, following: Variable) -> list[Variable] | None:
        """If a state only adds up products and sums, and nothing else reads it: its terms."""
        terms, todo, found = [], [following], False
        while todo:
            value = todo.pop()
            if value is state:
                found = True
            elif value.block is not self.step or value.op is None or value.type != state.type:
                return None
            elif value.op.definition is ops.add and self._uses[value] == 1:
                todo += value.op.inputs
            elif self._is_summable(value):
                terms.append(value)
            else:
                return None
        return terms if found and terms and self._uses[state] == 1 else None

    def _is_summable(self, value: Variable) -> bool:
        op = value.op
        if op is None or not all(self._varies(op)) or not self._can_batch(op):
            return False
        if op.type in ("reshape", "transpose"):
            return self._is_summable(op.inputs[0])
        if op.type == "matmul":
            return op.inputs[0].shape[:-2] == op.inputs[1].shape[:-2]
        return op.type == "reduce_sum"

    def total(self, start: Variable, terms: Sequence[Variable]) -> Variable:
        for term in terms:
            start = self.builder.primitive(ops.add, [start, self._sum(term)], start.type, {})
        return start

    def _sum(self, value: Variable) -> Variable:
        """The sum of a step's value over all steps."""
        op, builder, length = value.op, self.builder, self.loop.length
        assert op is not None
        if op.definition.view:
            return builder.primitive(op.definition, [self._sum(op.inputs[0])], value.type, op.attrs)
        operands = [self._within_limit(v) for v in op.inputs]
        builder.origin = op.origin
        if op.type == "reduce_sum":
            axes = (0, *(i + 1 for i in axes_of(op.attrs["axis"], op.inputs[0].ndim)))
            kept = tuple(s for i, s in enumerate(operands[0].shape) if i not in axes)
            attrs = {"axis": axes, "keepdims": False}
            sums = builder.primitive(op.definition, operands, Type(kept, value.dtype), attrs)
            return reshaped(builder, sums, value.shape)
        # Time joins the axis that the product sums over.
        *lead, rows, columns = value.shape
        count, depth = len(lead), product((length, op.inputs[0].shape[-1]))
        batch = range(1, count + 1)
        a = transposed(builder, operands[0], [*batch, 0, count + 2, count + 1])
        a = transposed(
            builder, reshaped(builder, a, (*lead, depth, rows)), [*range(count), count + 1, count]
        )
        b = transposed(builder, operands[1], [*batch, 0, count + 1, count + 2])
        b = reshaped(builder, b, (*lead, depth, columns))
        return builder.primitive(op.definition, [a, b], value.type, {})

    def _within_limit(self, value: Variable) -> Variable:
        """A value over time, with zeros at the steps that do not run."""
        builder, limit, length = self.builder, self.loop.limit, self.loop.length
        whole = base = self.over_time(value)
        while base.op is not None and base.op.type in ("transpose", "reshape"):
            base = base.op.inputs[0]
        maker = base.op
        if limit is None or (maker and maker.attrs.get("limited") and Loop(maker).limit is limit):
            return whole
        if value.op is not None and value.op.type == "transpose":  # mask it as it lies in memory
            masked = self._within_limit(value.op.inputs[0])
            return batched(builder, value.op, [masked], [True], length)
        times = builder.primitive(
            builtin_ops["iota"], [], Type((length,), INT64), {"length": length}
        )
        runs = builder.primitive(ops.less, [times, limit], Type((length,), BOOL), {})
        runs = reshaped(builder, runs, (length, *[1] * value.ndim))
        if not whole.is_float:
            return builder.primitive(
                ops.multiply, [builder.cast(runs, whole.dtype), whole], whole.type, {}
            )
        return builder.primitive(ops.keep, [runs, whole], whole.type, {})

    def finish(self) -> None:
        loop = self.loop
        substitute(self.step, self._replaced)
        limit = [] if loop.limit is None else [loop.limit]
        loop.op.inputs = Variables([*loop.initial, *self.sequences, *limit, *captured([self.step])])
