"""When each value of a lowered block is freed, and which ops write over an input.

An op overwrites an input only if this run allocated it and nothing reads it, or a view of it,
afterwards. An activation whose gradient reads only its output therefore runs in place, with no
list of such ops. Feeds, parameters and constants are never the run's own.
"""

from collections import Counter
from collections.abc import Sequence

from fluidnb.executor.fusion.regions import REGION
from fluidnb.program import Block, Operator, Variable


class MemoryPlan:
    def __init__(self, block: Block, results: Sequence[Variable], states: Sequence[Variable] = ()):
        """`results` outlive the block. In a loop's step, they are the next values of `states`."""
        self._base: dict[Variable, Variable] = {}  # the array that a view looks into
        self._owned: set[Variable] = set()
        last_use = dict.fromkeys(block.inputs, -1)
        lent: set[Variable] = set()  # to code that may keep a reference
        for place, op in enumerate(block.ops):
            for variable in (*op.inputs, *op.outputs):
                if variable.block is block and variable.kind != "constant":
                    last_use[variable] = place
            if op.definition.view:
                self._base[op.outputs[0]] = self.base(op.inputs[0])
            elif op.definition.primitive or op.definition is REGION:
                self._owned.update(op.outputs)
            elif op.definition.builtin or op.definition.opaque:  # a user's kernel gets copies
                lent.update(map(self.base, op.inputs))
        self._returned = Counter(map(self.base, results))
        self._owned -= lent
        self._owned.update(
            state
            for state, following in zip(states, results, strict=False)
            if state not in lent and self.is_private(following)
        )
        for result in results:
            last_use.pop(result, None)
        self.frees: dict[int, list[Variable]] = {}  # by the place of the op after which they go
        self._busy_until: dict[Variable, int] = {}
        for variable, place in last_use.items():
            self.frees.setdefault(place, []).append(variable)
            base = self.base(variable)
            self._busy_until[base] = max(place, self._busy_until.get(base, -1))
        self.overwrites: dict[Operator, Variable] = {}
        for place, op in enumerate(block.ops):
            if op.definition.primitive and op.definition.takes_out:
                self._choose_target(op, place)

    def base(self, variable: Variable) -> Variable:
        return self._base.get(variable, variable)

    def is_private(self, result: Variable) -> bool:
        """Whether a result is a new array that nothing else refers to."""
        return result in self._owned and result.kind == "result" and self._returned[result] == 1

    def _choose_target(self, op: Operator, place: int) -> None:
        output = op.outputs[0]
        if not output.shape:  # NumPy's scalars cannot be written to
            return
        for candidate in op.inputs if op.definition.elementwise else op.inputs[:1]:
            if (
                candidate in self._owned
                and candidate not in self._returned
                and self._busy_until[candidate] == place
                and candidate.type == output.type
                and not any(self._base.get(v) is candidate for v in op.inputs)
            ):
                self.overwrites[op] = candidate
                return
