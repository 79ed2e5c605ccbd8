"""A step's primitive, applied to all steps at once: its operands gain a leading axis of time."""

from collections.abc import Sequence

from fluidnb import ops
from fluidnb.executor.lowering.builder import Builder
from fluidnb.executor.lowering.simplifying import BROADCAST, RESHAPE, transposed_order
from fluidnb.ops.indexing import ALL, ARRAY
from fluidnb.ops.shapes import axes_of, padded
from fluidnb.program import Attrs, Operator, Shape, Size, Type, Variable

_REDUCTIONS = ("reduce_sum", "max", "min", "finite_peak")
_REARRANGING = ("reshape", "broadcast_to", "transpose", "slice", "concatenate")


def can_batch(op: Operator, varies: Sequence[bool]) -> bool:
    """`varies` says which inputs differ from step to step."""
    if not op.definition.primitive or not any(varies):
        return False
    if op.type == "matmul":
        return all(v.ndim > 1 for v in op.inputs)
    # An index that varies stays with its step: an error must name it, and padding holds anything.
    if op.type == "gather":
        return op.attrs["key"] == (ARRAY,) and not varies[1]
    return op.definition.elementwise or op.type in (*_REDUCTIONS, *_REARRANGING)


def reshaped(builder: Builder, value: Variable, shape: Shape) -> Variable:
    return builder.primitive(RESHAPE, [value], Type(shape, value.dtype), {"shape": shape})


def transposed(builder: Builder, value: Variable, axes: Sequence[int]) -> Variable:
    type = Type(tuple(value.shape[i] for i in axes), value.dtype)
    return builder.primitive(ops.transpose, [value], type, {"axes": tuple(axes)})


def batched(
    builder: Builder,
    op: Operator,
    operands: Sequence[Variable],
    varies: Sequence[bool],
    length: Size,
) -> Variable:
    (output,), x = op.outputs, op.inputs[0]
    shape = (length, *output.shape)
    operands, attrs = list(operands), dict[str, object](op.attrs)
    if op.definition.elementwise or op.type in ("matmul", "broadcast_to"):
        for i in (i for i, flag in enumerate(varies) if flag):
            aligned = (length, *padded(op.inputs[i].shape, output.ndim))
            operands[i] = reshaped(builder, operands[i], aligned)
    elif op.type == "concatenate":
        for i in (i for i, flag in enumerate(varies) if not flag):
            whole = Type((length, *operands[i].shape), x.dtype)
            operands[i] = builder.primitive(BROADCAST, [operands[i]], whole, {"shape": whole.shape})
    return builder.primitive(
        op.definition, operands, Type(shape, output.dtype), attrs | _shifted(op, shape)
    )


def _shifted(op: Operator, shape: Shape) -> Attrs:
    """The attributes that the new axis changes."""
    attrs, rank = op.attrs, op.inputs[0].ndim
    changed: Attrs = {"shape": shape} if "shape" in attrs else {}
    if op.type == "concatenate":
        changed["axis"] = attrs["axis"] % rank + 1
    elif op.type in _REDUCTIONS:
        changed["axis"] = tuple(i + 1 for i in axes_of(attrs["axis"], rank))
    elif op.type == "transpose":
        changed["axes"] = (0, *(i + 1 for i in transposed_order(attrs, rank)))
    elif "key" in attrs:
        changed["key"] = (ALL, *attrs["key"])
    return changed
