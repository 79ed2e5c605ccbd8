"""A gradient rule as a formula, read back from the ops that the rule adds."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fluidnb.program import Block, Operator, Scratch, Variable
from fluidnb.program.listing import show_attr
from fluidnb.program.liveness import live_ops
from fluidnb.registry.rules import rule_in_force, trace_rule

MAX_LINES, MAX_TERM = 12, 44
_INFIX = {
    "add": ("+", 2), "subtract": ("−", 2), "multiply": ("·", 3), "divide": ("/", 3),
    "matmul": ("@", 3), "power": ("^", 5), "less": ("<", 1), "less_equal": ("≤", 1),
    "greater": (">", 1), "greater_equal": ("≥", 1), "equal": ("==", 1), "not_equal": ("≠", 1),
}  # fmt: skip
_NEGATION, _ATOM = 4, 6


class _Term(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def signature(op: Operator) -> str:
    """The forward op, in the names that its rule uses."""
    outputs = "y" if len(op.outputs) == 1 else ", ".join(f"y{i}" for i in range(len(op.outputs)))
    return f"{outputs} = {op.type}({', '.join(_input_names(op))})"


def of_grad_op(op: Operator) -> list[str]:
    """What a grad op computes: the part of the rule that its pass needed."""
    assert op.body is not None and op.forward is not None
    names = _input_names(op.forward)
    results = zip(op.body.writes, op.body.block.outputs, strict=True)
    return _lines(op.body.block, [(f"d{names[i]}", result) for i, result in results])


def of_rule(op: Operator) -> list[str]:
    """The whole rule now in force for a forward op; nothing if it has none of its own."""
    if (rule := rule_in_force(op.definition)) is None:
        return []
    types = [v.type for v in op.inputs], [v.type for v in op.outputs]
    block, gradients = trace_rule(op.definition, rule, *types, op.attrs, Scratch())
    results = zip(_input_names(op), gradients, op.inputs, strict=True)
    return _lines(
        block, [(f"d{name}", g) for name, g, x in results if g is not None and x.is_float]
    )


def _input_names(op: Operator) -> list[str]:
    numbered = (f"x{i}" for i in range(len(op.inputs)))
    return [*op.definition.input_names, *numbered][: len(op.inputs)]


def _lines(block: Block, results: Sequence[tuple[str, Variable]]) -> list[str]:
    """One line for each result, after a line for each term that is long or used twice."""
    ops = live_ops(block.ops, [result for _, result in results])
    uses = Counter([*(v for op in ops for v in op.inputs), *(v for _, v in results)])
    terms: dict[Variable, _Term] = {}
    lines: list[str] = []

    def term(v: Variable) -> _Term:
        if v.kind == "constant":
            return _Term(str(v.type) if v.shape else f"{v.value + 0:.6g}")
        return terms.get(v) or _Term(v.name)

    read = {v for op in ops for v in op.inputs}
    for op in ops:
        found, first = _applied(op, [*map(term, op.inputs)]), op.outputs[0]
        is_long = first in read and len(found.text) > MAX_TERM
        if len(op.outputs) > 1 or uses[first] > 1 or is_long:
            name = f"t{len(lines) + 1}"
            lines.append(f"{name} = {found.text}")
            found = _Term(name)
        for i, output in enumerate(op.outputs):
            terms[output] = found if len(op.outputs) == 1 else _Term(f"{found.text}[{i}]")
    lines += [f"{name} = {term(result).text}" for name, result in results]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES // 2 : -MAX_LINES // 2] = [f"… {len(lines) - MAX_LINES} more lines"]
    return lines


def _applied(op: Operator, operands: list[_Term]) -> _Term:
    if op.definition.builtin:
        if op.type in _INFIX:
            (sign, binding), (left, right) = _INFIX[op.type], operands
            is_product = sign == "·" and right.binding == binding and " @ " not in right.text
            before = left.within(binding + (sign == "^" or binding == 1))
            return _Term(f"{before} {sign} {right.within(binding + (not is_product))}", binding)
        if op.type == "pow":
            return _Term(
                f"{operands[0].within(_ATOM)} ^ {op.attrs['factor']:g}", _INFIX["power"][1]
            )
        if op.type == "negative":
            return _Term(f"−{operands[0].within(_NEGATION + 1)}", _NEGATION)
        rank = op.outputs[0].ndim
        axes = op.attrs.get("axes") or (*reversed(range(rank)),)
        if op.type == "transpose" and axes == (*range(rank - 2), rank - 1, rank - 2):
            return _Term(f"{operands[0].within(_ATOM)}ᵀ")
    defaults = op.definition.defaults
    settings = [
        f"{name}={shown}"
        for name, value in op.attrs.items()
        if name != "dtype" and (shown := show_attr(value)) != show_attr(defaults.get(name))
    ]
    return _Term(f"{op.type}({', '.join([*(t.text for t in operands), *settings])})")
