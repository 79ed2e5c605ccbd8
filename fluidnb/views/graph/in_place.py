"""Whether an op writes over its input, asked of the executor's own plan, and why."""

from collections import defaultdict

from fluidnb.executor import Executor
from fluidnb.program import Operator, Program, Variable
from fluidnb.views.names import Names

MAX_OPS = 5_000  # planning more than this would make a click wait


class InPlace:
    """For a run that fetches the loss and its gradients, or else whatever nothing reads."""

    def __init__(self, program: Program, names: Names) -> None:
        self._names = names
        self._readers: defaultdict[Variable, list[Operator]] = defaultdict(list)
        ops = [op for op in program.blocks[0].walk() if op.role != "optimize"]
        ops = [op for op in ops if not (op.backward and op.backward.superseded)]
        for op in ops:
            for variable in op.inputs:
                self._readers[variable if variable.origin is None else variable.origin].append(op)
        self._overwrites: dict[Operator | None, Operator | None] | None = None
        if len(ops) <= MAX_OPS:
            top = [v for op in ops if op.block.parent is None for v in op.outputs]
            ends = [v for v in top if v not in self._readers and v.origin is None]
            lowered = Executor().plan(program, ends).function.overwrites
            self._overwrites = {
                op.origin: target.op and target.op.origin
                for op, target in lowered.items()
                if target.op is None or target.op.origin is not op.origin
            }

    def explain(self, op: Operator) -> str:
        if self._overwrites is None:
            return f"Not worked out: the program has more than {MAX_OPS:,} ops."
        fitting = [v for v in op.inputs if v.type == op.outputs[0].type]
        if op in self._overwrites:
            taken = [v for v in fitting if v.op is self._overwrites[op]] or fitting
            name = f"`{self._names(taken[0])}`" if taken else "its input"
            readers = self._readers[taken[0]] if taken else []
            if op.role == "forward" and any(reader.role == "backward" for reader in readers):
                return f"Yes. It overwrites {name}: the backward block has its own copy of that."
            reason = ", not even its gradient rule" * (op.role == "forward")
            return f"Yes. It overwrites {name}, which nothing reads afterwards{reason}."
        if op.definition.view:
            return "No need: it returns a view of its input."
        if not op.definition.builtin and op.body is None:
            return "No. This kernel returns an array of its own."
        if not fitting:
            return "No. No input has its result's shape and dtype."
        return "No. " + " ".join(dict.fromkeys(self._obstacle(op, v) for v in fitting[:3]))

    def _obstacle(self, op: Operator, variable: Variable) -> str:
        name = f"`{self._names(variable)}`"
        if not variable.shape:
            return "Scalars are never overwritten."
        if variable.kind not in ("result", "input"):
            kind = "fed" if variable.kind == "data" else f"a {variable.kind}"
            return f"{name} is {kind}, and those are never overwritten."
        readers = self._readers[variable if variable.origin is None else variable.origin]
        if later := readers[readers.index(op) + 1 :]:
            own = [reader for reader in later if reader.forward is op]
            return f"{name} is read later by `{(own or later)[0].type}`."
        return f"Its kernel cannot write its result over {name}, or that array is not its own."
