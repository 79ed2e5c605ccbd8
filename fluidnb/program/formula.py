"""Ops read back as the Python that would add them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fluidnb.program.assignment import target_of
from fluidnb.program.block import Block, Operator
from fluidnb.program.listing import show_attr
from fluidnb.program.liveness import live_ops
from fluidnb.program.variable import Variable

MAX_TERM = 44
_INFIX = {
    "less": ("<", 1), "less_equal": ("<=", 1), "greater": (">", 1), "greater_equal": (">=", 1),
    "equal": ("==", 1), "not_equal": ("!=", 1), "bitwise_and": ("&", 1), "bitwise_or": ("|", 1),
    "add": ("+", 2), "subtract": ("-", 2), "multiply": ("*", 3), "divide": ("/", 3),
    "matmul": ("@", 3), "power": ("**", 5),
}  # fmt: skip
_NEGATION, _POWER, _ATOM = 4, 5, 6


class _Term(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def assigned_names(block: Block) -> dict[Variable, str]:
    """The variables that a traced function kept under a name, if it gave that name to no other."""
    calls = {op.source[2:]: op for op in block.ops if op.source.code}  # each call's last op
    found = {op.outputs[0]: target_of(*call) for call, op in calls.items()}
    counts = Counter(name for name in found.values() if isinstance(name, str))
    counts.update(v.name for v in block.inputs)
    return {v: name for v, name in found.items() if isinstance(name, str) and counts[name] == 1}


def expression(variable: Variable, names: Mapping[Variable, str]) -> str:
    """What a variable is computed from. If that is long, the innermost parts are `...`."""

    def term(v: Variable, depth: int) -> _Term:
        if v in names and (v is not variable or v.op is None):
            return _Term(names[v])
        if v.op is None:
            return _leaf(v)
        if not depth:
            return _Term("...")
        whole = _applied(v.op, [term(operand, depth - 1) for operand in v.op.inputs])
        return _output(whole, v)

    texts = [term(variable, depth).text for depth in range(6, 1, -1)]
    return next((text for text in texts if len(text) <= MAX_TERM + 12), texts[-1])


def assignments(
    block: Block, results: Sequence[tuple[str, Variable]], names: Mapping[Variable, str]
) -> list[str]:
    """One line for each result, after a line for each term that is long or used twice."""
    ops = live_ops(block.ops, [result for _, result in results])
    uses = Counter([*(v for op in ops for v in op.inputs), *(v for _, v in results)])
    read = {v for op in ops for v in op.inputs}
    terms: dict[Variable, _Term] = {}
    lines: list[str] = []
    for op in ops:
        found, first = _applied(op, [terms.get(v) or _leaf(v) for v in op.inputs]), op.outputs[0]
        is_long = first in read and len(found.text) > MAX_TERM
        if len(op.outputs) > 1 or uses[first] > 1 or is_long:
            name = names.get(first, f"t{len(lines) + 1}")
            lines.append(f"{name} = {found.text}")
            found = _Term(name)
        terms |= {output: _output(found, output) for output in op.outputs}
    texts = [(name, (terms.get(v) or _leaf(v)).text) for name, v in results]
    return lines + [f"{name} = {text}" for name, text in texts if name != text]


def _leaf(variable: Variable) -> _Term:
    if variable.kind != "constant":
        return _Term(variable.name)
    if variable.shape:
        return _Term(str(variable.type))
    return _Term(f"{variable.value + 0:.6g}", _NEGATION if variable.value < 0 else _ATOM)


def _output(whole: _Term, output: Variable) -> _Term:
    assert output.op is not None
    outputs = output.op.outputs
    return whole if len(outputs) == 1 else _Term(f"{whole.text}[{output.place_in(outputs)}]")


def _applied(op: Operator, operands: list[_Term]) -> _Term:
    type = op.type if op.definition.builtin else None
    if type in _INFIX:
        (sign, binding), (left, right) = _INFIX[type], operands
        is_product = sign == "*" and right.binding == binding and " @ " not in right.text
        before = left.within(binding + (binding in (1, _POWER)))
        return _Term(f"{before} {sign} {right.within(binding + (not is_product))}", binding)
    if type == "pow":
        return _Term(f"{operands[0].within(_ATOM)} ** {op.attrs['factor']:.6g}", _POWER)
    if type == "negative":
        return _Term(f"-{operands[0].within(_POWER)}", _NEGATION)
    if type == "cast" and not op.inputs[0].is_float:  # as a mask in a product gets by itself
        return operands[0]
    if type == "slice":
        return _Term(f"{operands[0].within(_ATOM)}[{', '.join(map(show_attr, op.attrs['key']))}]")
    if type == "transpose" and op.attrs["axes"] is None:
        return _Term(f"{operands[0].within(_ATOM)}.T")
    rank = op.outputs[0].ndim
    if type == "transpose" and op.attrs["axes"] == (*range(rank - 2), rank - 1, rank - 2):
        return _Term(f"{operands[0].within(_ATOM)}.{'T' if rank == 2 else 'mT'}")
    defaults = op.definition.defaults
    settings = [
        f"{name}={shown}"
        for name, value in op.attrs.items()
        if name != "dtype" and (shown := show_attr(value)) != show_attr(defaults.get(name))
    ]
    name = "sum" if type == "reduce_sum" else op.type
    return _Term(f"{name}({', '.join([*(t.text for t in operands), *settings])})")
