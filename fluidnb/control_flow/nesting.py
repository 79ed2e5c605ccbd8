"""What loops and conditions share: nested operands, and grad blocks' view of forward values."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from fluidnb.backward.sweep import Sweep
from fluidnb.program import Block, Error, GradientError, Operator, Program, ShapeError, Variable
from fluidnb.program.copying import Copier, substitute
from fluidnb.program.dims import names_in
from fluidnb.program.liveness import live_ops
from fluidnb.program.program import require_visible
from fluidnb.registry.kernels import is_repeatable
from fluidnb.registry.operands import as_variable


def leaves(tree: Any) -> list[Any]:
    """The variables in nested tuples, lists and dicts."""
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree)])
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves(item)]
    return [] if tree is None else [tree]


def rebuilt(tree: Any, values: Sequence[Any] | Iterator[Any]) -> Any:
    """A structure like `tree`, with these leaves."""
    values = iter(values)
    if isinstance(tree, dict):
        return {key: rebuilt(tree[key], values) for key in sorted(tree)}
    if isinstance(tree, tuple | list):
        items = [rebuilt(item, values) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else next(values)


def outline(tree: Any) -> str:
    """A structure as text; tuples and lists count as the same."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {outline(tree[key])}" for key in sorted(tree)) + "}"
    if isinstance(tree, tuple | list):
        return "(" + ", ".join(map(outline, tree)) + ")"
    return "None" if tree is None else "variable"


def call(function: Callable[..., Any], usage: str, *arguments: Any) -> Any:
    """Call the user's step, test or branch; the views label its arguments as it names them."""
    try:
        named = inspect.signature(function).bind(*arguments).arguments
    except TypeError as cause:
        if callable(function):
            problem = f"`{getattr(function, '__name__', function)}` cannot be called so: {cause}"
            remedy = "A state or an input of several parts arrives as one tuple."
        else:
            problem, remedy = f"got {function!r}", "Pass the function itself, or a lambda."
        raise Error(f"Expected a function `{usage}`, but {problem}.", remedy) from None
    for name, argument in named.items():
        if isinstance(argument, Variable):
            argument.label = name
    return function(*arguments)


def result_of(value: Any, block: Block, like: Variable | None = None) -> Variable:
    """What a block returns, as a variable; a number or `zeros` adopts the dtype of `like`."""
    program = block.program
    if isinstance(value, Variable):
        require_visible(program.find(value, "what a step or a branch returns"), block, "A block")
    adopts = like is not None and (
        value.weak and like.is_float if isinstance(value, Variable) else True
    )
    with program.building(current_block=block):
        return as_variable(value, program, like.dtype if like is not None and adopts else None)


def as_condition(value: Any, program: Program, what: str) -> Variable:
    condition = result_of(value, program.current_block)
    if condition.size != 1:
        raise ShapeError(
            f"{what} must have one element, but is {condition.type}.",
            "Reduce it with fl.any or fl.all, or choose element by element with fl.where.",
            offenders=[condition],
        )
    return condition if condition.dtype.kind == "b" else condition != 0


def local_sizes(block: Block) -> set[str]:
    """The sizes that can differ from one execution of a block to the next."""
    return {size for op in block.ops for size in op.sizes_decided()}


def require_fixed_sizes(block: Block) -> None:
    varying = local_sizes(block)
    for output in block.outputs:
        if not varying.isdisjoint(names_in(output.shape)):
            raise ShapeError(
                "A step or a branch cannot return an array whose size it decides as it runs.",
                "Reduce the array first, or mask with fl.where in place of a boolean index.",
                offenders=[output],
            )


def captured(blocks: Sequence[Block]) -> list[Variable]:
    return [*dict.fromkeys(v for block in blocks for v in block.outer_reads())]


def recompute(sweep: Sweep, block: Block, kept: Collection[Variable] = ()) -> list[Operator]:
    """Start a grad block with copies of the forward ops whose values it reads but cannot keep."""
    assert block.forward is not None
    own, forward = block.ops, block.forward.ops
    needed = live_ops([*forward, *own], [v for op in own for v in op.outputs], kept)
    copier = Copier(block.program, {}, "@AGAIN")
    needed = [op for op in needed if op.block is block.forward]
    for op in needed:
        if not is_repeatable(op):
            raise GradientError(
                f"The gradient of this branch or step must compute `{op.type}` again, but a "
                "custom kernel there gives other results each time.",
                "Feed its random numbers as data, or use fl.dropout, whose masks can be replayed.",
                source=op.source,
            )
    block.ops = []
    copier.copy(needed)
    copies, block.ops = block.ops, block.ops + own
    for old, new in copier.ops.items():
        new.origin, new.role, new.backward = old, "backward", sweep.record
    for old_variable, new_variable in copier.variables.items():
        new_variable.origin = old_variable
    substitute(block, copier.variables)
    return copies
