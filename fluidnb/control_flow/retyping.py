"""A state that starts as plain `zeros` takes the dtype that the step returns for it.

The step is called only once, before that dtype is known, so its block is mended afterwards.
"""

from collections.abc import Sequence

from fluidnb.program import Block, DType, Operator, Type, Variable
from fluidnb.program.copying import substitute
from fluidnb.program.source import Source, user_line
from fluidnb.program.variable import Variables
from fluidnb.registry import builtin_ops

_CAST = builtin_ops["cast"]


def settle_states(block: Block, following: Sequence[Variable]) -> None:
    """Give each weak state among the block's inputs the dtype of its next value."""
    pairs = zip(block.inputs, following, strict=False)
    unsettled = {state: new for state, new in pairs if state.weak and new.is_float}
    # Widening one state can widen another's next value, so narrowing comes last.
    while widened := [s for s, new in unsettled.items() if not new.weak and new.dtype >= s.dtype]:
        for state in widened:
            _widen(block, state, unsettled.pop(state).dtype)
    for place, state in enumerate(block.inputs):
        if state in unsettled and unsettled[state].dtype < state.dtype:
            _narrow(block, place, unsettled[state].dtype)


def _narrow(block: Block, place: int, dtype: DType) -> None:
    wide = block.inputs[place]
    name = block.program.fresh_name("state")
    state = block.inputs[place] = block.add_variable(name, Type(wide.shape, dtype), "input")
    wide.kind = "result"
    block.ops.insert(0, Operator(block, _CAST, [state], [wide], {"dtype": wide.dtype}, user_line()))


def _widen(block: Block, state: Variable, dtype: DType) -> None:
    """Promote where the state was rounded to meet a narrower input, and all that follows."""
    before = {state: state.dtype}
    state.dtype, state.weak = dtype, False
    ops, block.ops[:] = list(block.ops), []
    for op in ops:
        if not before.keys().isdisjoint(op.inputs):
            if op.definition is _CAST:
                promotes = op.outputs[0].weak  # otherwise the user asked for that dtype
                op.attrs = {"dtype": dtype} if promotes else op.attrs
            else:
                fixed = op.blocks or op.body or op.definition.promote == "none"
                promotes = not fixed and op.attrs.get("dtype") is None
                promotes &= all(v.dtype <= dtype for v in op.inputs if v.is_float)
                floats = [v for v in op.inputs if v.is_float]
                _convert(op, {v: dtype if promotes else before.get(v, v.dtype) for v in floats})
            for output in op.outputs if promotes else ():
                if output.is_float and output.dtype <= dtype:
                    before[output] = output.dtype
                    output.dtype, output.weak = dtype, False
        block.ops.append(op)


def _convert(op: Operator, dtypes: dict[Variable, DType]) -> None:
    casts = {v: _cast(op.block, v, to, op.source) for v, to in dtypes.items() if v.dtype != to}
    op.inputs = Variables(casts.get(v, v) for v in op.inputs)
    for inner in op.blocks:
        substitute(inner, casts)


def _cast(block: Block, variable: Variable, dtype: DType, source: Source) -> Variable:
    if variable.kind == "constant" and variable.weak:
        return block.add_constant(variable.stored, dtype)
    (result,) = block.add_results("cast", [Type(variable.shape, dtype)])
    block.append(_CAST, [variable], [result], {"dtype": dtype}, source)
    return result
