"""A gradient rule as a formula, read back from the ops that the rule adds."""

import re
from collections.abc import Sequence

from fluidnb.program import Block, Operator, Scratch, Source, Variable
from fluidnb.program.formula import assigned_names, assignments
from fluidnb.registry.rules import rule_in_force, rule_line, trace_rule

MAX_LINES = 12
_SIGNS = {"**": "^", "*": "·", "-": "−", "<=": "≤", ">=": "≥", "!=": "≠", ".T": "ᵀ", ".mT": "ᵀ"}
_SIGN = re.compile(r"\*\*?|(?<!\de)-|[<>!]=|\.m?T\b")


def signature(op: Operator) -> str:
    """The forward op, in the names that its rule uses."""
    outputs = "y" if len(op.outputs) == 1 else ", ".join(f"y{i}" for i in range(len(op.outputs)))
    return f"{outputs} = {op.type}({', '.join(_input_names(op))})"


def of_grad_op(op: Operator) -> list[str]:
    """What a grad op computes: the part of the rule that its pass needed."""
    assert op.body is not None and op.forward is not None
    names = _input_names(op.forward)
    results = zip(op.body.writes, op.body.block.outputs, strict=True)
    return _lines(
        op.body.block, [(f"d{names[i]}", result) for i, result in results], op.body.source
    )


def of_rule(op: Operator) -> list[str]:
    """The whole rule now in force for a forward op; nothing if it has none of its own."""
    if (rule := rule_in_force(op.definition)) is None:
        return []
    types = [v.type for v in op.inputs], [v.type for v in op.outputs]
    block, gradients = trace_rule(op.definition, rule, *types, op.attrs, Scratch())
    results = zip(_input_names(op), gradients, op.inputs, strict=True)
    return _lines(
        block,
        [(f"d{name}", g) for name, g, x in results if g is not None and x.is_float],
        rule_line(rule),
    )


def _input_names(op: Operator) -> list[str]:
    numbered = (f"x{i}" for i in range(len(op.inputs)))
    return [*op.definition.input_names, *numbered][: len(op.inputs)]


def _lines(block: Block, results: Sequence[tuple[str, Variable]], rule: Source | None) -> list[str]:
    """`rule` is where a user wrote it. Then its terms have the names that they have there."""
    plain = assignments(block, results, assigned_names(block) if rule else {})
    lines = [_SIGN.sub(lambda sign: _SIGNS[sign[0]], line) for line in plain]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES // 2 : -MAX_LINES // 2] = [f"… {len(lines) - MAX_LINES} more lines"]
    return lines
