"""The table of ops, and the decorators that fill it. Users' ops have their own namespace."""

import inspect
from collections.abc import Callable
from typing import Any, overload

from fluidnb.program import Error, GradientError
from fluidnb.program.errors import suggest
from fluidnb.registry.definition import Epoch, Function, OpDef
from fluidnb.registry.kernels import closure_of

builtin_ops: dict[str, OpDef] = {}
user_ops: dict[str, OpDef] = {}


def register(definition: OpDef) -> OpDef:
    table = builtin_ops if definition.builtin else user_ops
    if (old := table.get(definition.type)) is not None:
        if _are_siblings(old.kernel, definition.kernel):
            old.registered = False
        else:
            old.successor = definition
            Epoch.replacements += 1
    table[definition.type] = definition
    Epoch.value += 1
    return definition


def _are_siblings(old: Any, new: Any) -> bool:
    """Whether a factory made both kernels, from different arguments: neither replaces the other."""
    if not (inspect.isfunction(old) and inspect.isfunction(new)) or old.__code__ != new.__code__:
        return False
    return any(a is not b for a, b in zip(closure_of(old), closure_of(new), strict=True))


@overload
def op(kernel: Function, /, *, shape: Function | None = None, name: str | None = None) -> OpDef: ...
@overload
def op(
    *, shape: Function | None = None, name: str | None = None
) -> Callable[[Function], OpDef]: ...
def op(
    kernel: Function | None = None, /, *, shape: Function | None = None, name: str | None = None
) -> Any:
    """Define an op from its kernel, `kernel(xp, *inputs, **attrs)`; `xp` is NumPy or CuPy.

    Use it as a decorator, and give the op its gradient rule with `@my_op.gradient`. Parameters with
    defaults are attributes. `shape(*inputs, **attrs)` gives the output's shape (a list of shapes
    for several outputs, `None` for a size that depends on the values); without it, the shape is
    inferred. `name` is the op's type, by default the kernel's name.
    """
    if kernel is None:
        return lambda kernel: op(kernel, shape=shape, name=name)
    if not callable(kernel):
        raise Error(f"fl.op decorates a function, but got {kernel!r}.", "Use `name=` for a name.")
    name = name or getattr(kernel, "__name__", "op")
    definition = OpDef(name, kernel, shape, builtin=False)
    if not definition.input_names and not definition.variadic:
        raise Error(
            f"The kernel `{name}` must take the array module and then at least one input.",
            f"Write `def {name}(xp, x):`.",
        )
    # Lambdas share a name without being one op.
    definition.registered = name != "<lambda>"
    return register(definition) if definition.registered else definition


def composite(name: str | None = None, **traits: Any) -> Callable[[Function], OpDef]:
    """Define a built-in op in terms of other ops. Without a rule, its body is differentiated.

    Its type is `name`, or the kernel's own. `traits` are fields of OpDef.
    """
    return lambda kernel: register(OpDef(name or kernel.__name__.lstrip("_"), kernel, **traits))


def primitive(
    shape: Function, name: str | None = None, **traits: Any
) -> Callable[[Function], OpDef]:
    """Define a built-in op whose kernel runs on arrays. Each back end implements only these.

    `shape` is its shape rule; `name` and `traits` are as in `composite`. A kernel with an `out`
    parameter may be handed an array to write into: any input of an elementwise op, or the first
    input of an op that adds into it. One with a `counter` parameter gets the (seed, run, *steps)
    that decide its random numbers.
    """
    return composite(name, shape_rule=shape, primitive=True, **traits)


def find(type: str, *, builtin: bool) -> OpDef | None:
    """The op of this type in one namespace, grad ops of any order included."""
    table = builtin_ops if builtin else user_ops
    order = 0
    while type not in table and type.endswith("_grad"):
        type, order = type.removesuffix("_grad"), order + 1
    definition = table.get(type)
    for _ in range(order):
        definition = definition and definition.grad_op
    return definition


def lookup(op: str | Function) -> OpDef:
    """An op's definition, from its type, itself or its public function. Built-ins come first."""
    if isinstance(op, OpDef):
        return op.current
    type = op if isinstance(op, str) else getattr(op, "__name__", repr(op))
    if definition := find(type, builtin=True) or find(type, builtin=False):
        return definition
    raise GradientError(
        f"There is no op `{type}`.",
        suggest(type, [*builtin_ops, *user_ops], "`print(program)` shows each op's type."),
    )


def grad_op_type(op: str | Function) -> str:
    """The type of an op's grad op: "tanh" gives "tanh_grad", which gives "tanh_grad_grad"."""
    return lookup(op).grad_op.type
