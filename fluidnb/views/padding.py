"""The ops that `lengths` puts around the user's step. Views fold them away."""

from fluidnb.control_flow.loop import Loop, LoopDef
from fluidnb.control_flow.padding import mask_rows, skip_padding
from fluidnb.program import Operator, Variable


def padding_ops(op: Operator) -> set[Operator]:
    """Those in a loop's step, and those before the loop that they read."""
    if not isinstance(op.definition, LoopDef) or not (loop := Loop(op)).is_forward_with_lengths:
        return set()
    inside = [inner for inner in loop.step.ops if inner.definition in (skip_padding, mask_rows)]
    longest = [inner.inputs[2] for inner in inside if inner.definition is skip_padding][:1]
    read = [loop.sequences[-1], *longest, *(v for w in longest if w.op for v in w.op.inputs)]
    return {*inside, *(v.op for v in (*read, loop.limit) if v is not None and v.op)}


def is_plumbing(op: Operator, variable: Variable) -> bool:
    """Whether a padding op reads this for the sake of padded rows alone."""
    if op.definition is mask_rows:
        return variable is not op.inputs[1]
    return op.definition is skip_padding and variable is op.inputs[2]


def users_own(variable: Variable) -> Variable:
    """What the user's step returned, given what the step's block returns."""
    op = variable.op
    return op.inputs[1] if op is not None and op.definition is mask_rows else variable
