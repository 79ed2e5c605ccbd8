"""Questions about what an op is made of."""

from collections.abc import Iterator

from fluidnb.debugger.foreign import ForeignOpDef
from fluidnb.ops.shapes import broadcast
from fluidnb.program import Block, Operator, ShapeError
from fluidnb.registry.kernels import inspect_kernel


def inside(op: Operator) -> Block | None:
    """The ops that an op consists of; None for a primitive, a loop or an opaque kernel."""
    definition = op.definition.current
    if op.body is not None:
        return op.body.block
    if definition.primitive or definition.kernel is None:
        return None
    return inspect_kernel(definition, op.inputs, op.attrs, op.block.program).body


def leaves_of(op: Operator) -> Iterator[Operator]:
    """The primitives and opaque kernels that an op comes down to."""
    if (body := inside(op)) is None:
        yield op
    else:
        for inner in body.walk():
            yield from leaves_of(inner)


def is_elementwise(op: Operator) -> bool:
    """Whether each output element is known to depend only on the matching input elements."""
    return all(
        leaf.definition.pointwise
        if isinstance(leaf.definition, ForeignOpDef)
        else leaf.definition.elementwise or not leaf.inputs or leaf.type == "broadcast_to"
        for leaf in leaves_of(op)
    )


def is_users(op: Operator) -> bool:
    """Whether any of a user's kernels runs as part of an op."""
    if isinstance(op.definition, ForeignOpDef):
        return op.definition.is_custom
    body = op.body.block.walk() if op.body else ()
    return (not op.definition.builtin and not op.body) or any(map(is_users, body))


def could_be_elementwise(op: Operator) -> bool:
    """Whether its shapes are those of an elementwise op."""
    try:
        shape = broadcast(*[v.shape for v in op.inputs])
    except ShapeError:
        return False
    return len(op.outputs) == 1 and op.outputs[0].shape == shape and op.type != "matmul"


def input_names(op: Operator) -> list[str]:
    """What its kernel or rule calls its inputs. An op that takes any number may name fewer."""
    if op.body is not None:
        return [v.name for v in op.body.block.inputs]
    return op.definition.current.input_names
