"""From a gradient rule to a grad op's body: trace it, check it, keep what is wanted."""

from collections.abc import Sequence

from fluidnb.ops.layout import broadcast_axes, expect_shape
from fluidnb.ops.shapes import padded
from fluidnb.program import Body, GradientError, Operator, Shape, Variable
from fluidnb.program.dims import show_shape, when_large
from fluidnb.program.liveness import live_ops
from fluidnb.registry.definition import Function
from fluidnb.registry.rules import TracedRule, describe_rule, rule_line


def make_body(op: Operator, rule: Function, traced: TracedRule, wanted: Sequence[bool]) -> Body:
    block, gradients = traced
    writes = [i for i, g in enumerate(gradients) if g is not None and wanted[i]]
    with block.program:
        block.outputs = [_checked(op, rule, i, gradients[i]) for i in writes]  # type: ignore[arg-type]
    block.ops = live_ops(block.ops, block.outputs)
    read = {*block.outputs, *(v for inner in block.ops for v in inner.inputs)}
    reads = [i for i, v in enumerate(block.inputs) if v in read]
    block.inputs = [block.inputs[i] for i in reads]
    return Body(block, tuple(reads), tuple(writes), rule_line(rule))


def _checked(op: Operator, rule: Function, index: int, gradient: Variable) -> Variable:
    x = op.inputs[index]
    if gradient.dtype != x.dtype and (gradient.weak or gradient.kind == "constant"):
        gradient = gradient.astype(x.dtype)
    if gradient.shape != x.shape and _when_large(gradient) == _when_large(x):
        gradient = expect_shape(gradient, x.shape)  # two formulas for what should be one size
    if gradient.dtype != x.dtype:
        found, wanted = f"dtype {gradient.dtype}", f"dtype {x.dtype}"
        remedy = "Compute it from `dy`, or convert it with `.astype(x.dtype)`."
    elif gradient.shape != x.shape and not _was_broadcast(op, x.shape, gradient.shape):
        found, wanted = f"shape {show_shape(gradient.shape)}", f"shape {show_shape(x.shape)}"
        remedy = (
            "A gradient has its input's shape; only axes that the op broadcast are summed for "
            "you. For no gradient, return None."
        )
    else:
        return gradient
    raise GradientError(
        f"{describe_rule(op.definition, rule)} gave input {index} a gradient of {found}, "
        f"but that input has {wanted}.",
        remedy,
        offenders=[x],
        source=op.source,
    )


def _when_large(variable: Variable) -> Shape:
    return tuple(map(when_large, variable.shape))


def _was_broadcast(op: Operator, small: Shape, large: Shape) -> bool:
    """Whether `large` is `small`, repeated along axes that another input of the op has."""
    rank = len(large)
    if len(small) > rank or max(v.ndim for v in op.inputs) < rank:
        return False
    others = [padded(v.shape, rank)[-rank:] for v in op.inputs]
    return all(
        padded(small, rank)[axis] == 1 and any(shape[axis] == large[axis] for shape in others)
        for axis in broadcast_axes(small, large)
    )
