"""`cond`: only the branch that is taken runs, forward and backward."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from fluidnb.backward.paths import BlockOpDef
from fluidnb.backward.sweep import Sweep
from fluidnb.control_flow.nesting import (
    as_condition,
    call,
    captured,
    leaves,
    outline,
    rebuilt,
    recompute,
    require_fixed_sizes,
    result_of,
)
from fluidnb.program import Block, Operator, ShapeError, Variable, atomic
from fluidnb.program.program import program_of
from fluidnb.program.source import user_line
from fluidnb.registry import OpDef
from fluidnb.registry.applying import assume_large
from fluidnb.registry.operands import as_variable
from fluidnb.registry.table import register


class ConditionDef(BlockOpDef):
    """Reads (condition, *captured); its blocks are the true branch and the false one."""

    @cached_property
    def grad_op(self) -> OpDef:
        return ConditionDef(f"{self.type}_grad", forward=self)

    def sources(self, op: Operator, variable: Variable) -> Sequence[Variable]:
        return [branch.outputs[variable.place_in(op.outputs)] for branch in op.blocks]

    def controls(self, op: Operator) -> Sequence[Variable]:
        return op.inputs[:1]

    def differentiate(self, sweep: Sweep, op: Operator) -> None:
        arriving = [sweep.gradient(output) for output in op.outputs]
        wanted = [v for v in captured(op.blocks) if v in sweep.path]
        branches = []
        for word, forward in zip(("true", "false"), op.blocks, strict=True):
            reason = f"The {word} branch gets a grad block, which runs only if that branch did."
            inner, building = sweep.enter(op, forward, reason)
            with building as block:
                for result, gradient in zip(forward.outputs, arriving, strict=True):
                    if gradient is not None:
                        inner.seed(result, gradient, op)
                inner.run(forward.ops)
                shares = {v: inner.gradient(v) for v in wanted}
                # The other branch's values never exist, so none are kept: it computes its own.
                copies = recompute(sweep, block)
            sweep.log("leave", op, copies, "It computes again the branch's values that it reads.")
            branches.append((inner, block, shares))
        wanted = [v for v in wanted if any(shares[v] is not None for *_, shares in branches)]
        outputs = [sweep.share(v, op) for v in wanted]
        if not wanted:  # every rule on the way gave None, but an op has at least one output
            wanted = [v for v in captured(op.blocks) if v in sweep.path][:1]
            outputs = [sweep.declare(f"{v.name}@GRAD@UNUSED", v) for v in wanted]
        for inner, block, _ in branches:
            with sweep.program.building(current_block=block):
                block.outputs = [inner.gradient_or_zeros(v, op) for v in wanted]
        blocks = [block for _, block, _ in branches]
        added = sweep.emit(self.grad_op, [op.inputs[0], *captured(blocks)], outputs, {}, op)
        added.adopt(blocks)
        sweep.log("rule", op, [added], "The same condition chooses between the two grad blocks.")


COND = register(ConditionDef("cond"))


@atomic
def cond(pred: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of `if_true()` or of `if_false()`, as `pred` decides at run time.

    Both return the same structure, shapes and dtypes. The branch not taken is never computed.
    """
    program = program_of([pred], "cond")
    condition = as_condition(pred, program, "cond's predicate")
    with program.new_block() as yes:
        first = call(if_true, "if_true()")
    with program.new_block() as no:
        second = call(if_false, "if_false()")
    if outline(first) != outline(second) or not leaves(first):
        raise ShapeError(
            f"cond's branches must return variables in the same structure, but give "
            f"{outline(first)} and {outline(second)}."
        )
    for a, b in zip(leaves(first), leaves(second), strict=True):
        _add_outputs(yes, a, no, b)
    outer = program.current_block
    outputs = outer.add_results("cond", [v.type for v in yes.outputs])
    for output, a, b in zip(outputs, yes.outputs, no.outputs, strict=True):
        output.weak = a.weak and b.weak
    for branch in (yes, no):
        require_fixed_sizes(branch)
    outer.append(COND, [condition, *captured([yes, no])], outputs, {}, user_line()).adopt([yes, no])
    return rebuilt(first, outputs)


def _add_outputs(yes: Block, a: Any, no: Block, b: Any) -> None:
    """Return `a` from one branch and `b` from the other; the less definite one gives way."""
    if _firmness(a) < _firmness(b):
        yes, a, no, b = no, b, yes, a
    a = result_of(a, yes)
    b = result_of(b, no, like=a)
    for block, value, other in ((yes, a, b), (no, b, a)):
        with block.program.building(current_block=block):
            if value.is_float and other.is_float and value.dtype.itemsize < other.dtype.itemsize:
                value = as_variable(value, block.program, other.dtype)
            block.outputs.append(value if value.shape == other.shape else assume_large(value))
    if yes.outputs[-1].type != no.outputs[-1].type:
        raise ShapeError(
            f"cond's branches must return the same type, but give {a.type} and {b.type}.",
            "Broadcast or convert one of them; fl.zeros_like gives matching zeros.",
        )


def _firmness(value: Any) -> int:
    if isinstance(value, Variable):
        return 2 if value.weak else 3
    return 0 if isinstance(value, int) else 1
