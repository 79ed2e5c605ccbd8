"""Work, counted from shapes alone. Nothing reads the clock, so a rerun decides the same way."""

from collections.abc import Mapping, Sequence

from fluidnb.program import Operator, Shape
from fluidnb.program.dims import evaluate, names_in

# In nanoseconds, roughly, for NumPy on one core.
_CALL, _ELEMENT, _MULTIPLY_ADD = 600, 0.3, 0.03
_UNKNOWN = 8  # a size, or a trip count, that only the run decides


def count(shape: Shape, sizes: Mapping[str, int]) -> int:
    total = 1
    for size in shape:
        known = type(size) is int or all(name in sizes for name in names_in(size))
        total *= max(evaluate(size, sizes), 0) if known else _UNKNOWN
    return total


def multiply_adds(op: Operator, sizes: Mapping[str, int]) -> int:
    return count((*op.outputs[0].shape, op.inputs[0].shape[-1]), sizes)


def numpy_cost(ops: Sequence[Operator], sizes: Mapping[str, int]) -> float:
    """About how long NumPy takes over lowered ops, in nanoseconds."""
    total = 0.0
    for op in ops:
        total += _CALL
        if op.blocks:
            trips = count((op.attrs.get("length", 1),), sizes)
            total += trips * max(numpy_cost(block.ops, sizes) for block in op.blocks)
        elif op.type == "matmul":
            total += _MULTIPLY_ADD * multiply_adds(op, sizes)
        elif not op.definition.view:
            touched = op.inputs[1:] if op.type.endswith("_add") else op.outputs
            total += _ELEMENT * max(
                (count(v.shape, sizes) for v in (*touched, *op.inputs[: op.type != "gather"])),
                default=0,
            )
    return total
