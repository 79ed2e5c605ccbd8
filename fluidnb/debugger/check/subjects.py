"""The ops whose rules are to be checked, with what is known of each before any run."""

from collections.abc import Iterator
from typing import NamedTuple

from fluidnb.debugger import structure
from fluidnb.debugger.study import Study
from fluidnb.program import DType, Operator, Source
from fluidnb.program.dims import names_in
from fluidnb.registry.rules import rule_in_force, rule_line


class Subject(NamedTuple):
    op: Operator
    grad_op: Operator | None  # None if the rule gave nothing
    inputs: list[int]  # those whose gradients matter
    arrived: list[bool]  # which outputs have a gradient
    rule: Source | None  # where the rule is written, if a user wrote it
    narrow: DType | None  # a float type that this rule converts to, narrower than it is given
    is_users: bool  # a user's kernel runs as part of it
    is_elementwise: bool
    is_ragged: bool  # its shapes can differ from one execution to the next


def subjects_of(study: Study) -> Iterator[Subject]:
    """Each op that a gradient reaches; and each whose user's rule is part of the loss itself."""
    grad_ops = {d.op: d.added[0] for d in study.backward.log if d.kind == "rule"}
    for op in (op for op in study.ops if not op.blocks):
        inputs = [i for i, v in enumerate(op.inputs) if v in study.path]
        arrived = [v in study.gradients for v in op.outputs]
        if inputs and any(arrived) and (op.definition.differentiable or op in grad_ops):
            yield _subject(op, grad_ops.get(op), inputs, arrived)
        # As in a gradient penalty: a wrong rule there only changes the loss, so it agrees with it.
        if op.body and op.body.source and op.forward and op.forward.block.program is study.program:
            floats = [v.is_float for v in op.forward.outputs]
            yield _subject(op.forward, op, list(op.body.writes), floats)


def _subject(
    op: Operator, grad_op: Operator | None, inputs: list[int], arrived: list[bool]
) -> Subject:
    if grad_op is None or grad_op.body is None:
        rule, narrow = rule_line(rule_in_force(op.definition)), None
    else:
        rule = grad_op.body.source or (op.body.source if op.body else None)
        narrow = _narrow_dtype(op, grad_op) if grad_op.body.source else None
    shapes = tuple(v.shape for v in (*op.inputs, *op.outputs))
    return Subject(
        op,
        grad_op,
        inputs,
        arrived,
        rule,
        narrow,
        is_users=structure.is_users(op),
        is_elementwise=structure.is_elementwise(op) and structure.could_be_elementwise(op),
        is_ragged=any(size.is_unknown for size in names_in(shapes)),
    )


def _narrow_dtype(op: Operator, grad_op: Operator) -> DType | None:
    given = min(v.dtype.itemsize for v in (*op.inputs, *op.outputs) if v.is_float)
    casts = [leaf for leaf in structure.leaves_of(grad_op) if leaf.type == "cast"]
    results = [cast.outputs[0] for cast in casts if cast.inputs[0].is_float]
    dtypes = (v.dtype for v in results if v.is_float and not v.weak)
    return next((dtype for dtype in dtypes if dtype.itemsize < given), None)
