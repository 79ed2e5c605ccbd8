"""A program as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from fluidnb.program.dims import Dim

if TYPE_CHECKING:
    from fluidnb.program.block import Block, Operator
    from fluidnb.program.program import Program
    from fluidnb.program.variable import Variable


def show_attr(value: object) -> str:
    if isinstance(value, tuple):
        return "(" + ", ".join(map(show_attr, value)) + (",)" if len(value) == 1 else ")")
    if isinstance(value, slice):
        parts = ("" if p is None else str(p) for p in (value.start, value.stop, value.step))
        return ":".join(parts).removesuffix(":" if value.step is None else "")
    if isinstance(value, np.ndarray):
        return f"array{value.shape}"
    if value is Ellipsis:
        return "..."
    return str(value) if isinstance(value, Dim | np.dtype) else repr(value)


def show_operand(variable: Variable) -> str:
    """A variable's name, or a scalar constant's value."""
    is_literal = variable.kind == "constant" and not variable.shape
    return str(variable.value) if is_literal else variable.name


def show_op(op: Operator) -> str:
    arguments = [*map(show_operand, op.inputs)]
    arguments += [f"{name}={show_attr(value)}" for name, value in op.attrs.items()]
    return f"{_declare(op.outputs)} = {op.type}({', '.join(arguments)})"


def _declare(variables: list[Variable] | tuple[Variable, ...]) -> str:
    return ", ".join(f"{v.name}: {v.type}" for v in variables)


def block_lines(block: Block, indent: str = "  ") -> Iterator[str]:
    for op in block.ops:
        yield indent + show_op(op)
        for inner in op.blocks:
            yield f"{indent}  block {inner.idx}({_declare(inner.inputs)}):"
            yield from block_lines(inner, indent + "    ")
    if block.outputs:
        yield f"{indent}return {', '.join(map(show_operand, block.outputs))}"


def show_program(program: Program) -> str:
    declared = [
        f"  {v.kind} {v.name}: {v.type}"
        for v in program.variables.values()
        if v.kind in ("data", "parameter", "state") or (v.kind == "constant" and v.shape)
    ]
    return "\n".join(["block 0:", *declared, *block_lines(program.blocks[0])])
