"""A file holds no code, so it refers to each op's definition by name."""

from collections.abc import Collection
from typing import NamedTuple

from fluidnb.program import FileError, Source
from fluidnb.registry import OpDef, builtin_ops, user_ops
from fluidnb.storage import limits


class OpName(NamedTuple):
    name: str
    order: int  # of derivative: 2 with the name "tanh" is `tanh_grad_grad`
    custom: bool


def name_of(definition: OpDef, source: Source) -> OpName:
    definition, order = definition.current, 0
    while definition.forward is not None:
        definition, order = definition.forward, order + 1
    name = OpName(definition.type, order, not definition.builtin)
    if _table(name).get(name.name) is not definition:
        raise FileError(
            f"The op `{name.name}` cannot be saved: a file refers to ops by name, and this one is "
            "a one-off that no name stands for.",
            "Define it with @fl.op under a name of its own (`name=` gives one), and build the "
            "program with that.",
            source=source,
        )
    return name


def definitions_of(names: Collection[OpName]) -> dict[OpName, OpDef]:
    for custom, what, remedy in (
        (False, "ops that this release lacks", "A newer fluidnb wrote it. Upgrade to load it."),
        (True, "custom ops that are not defined", "Run their @fl.op definitions, then load it."),
    ):
        missing = sorted({n.name for n in names if n.custom == custom and n.name not in _table(n)})
        if missing:
            raise FileError(f"It uses {what}: {', '.join(f'`{n}`' for n in missing)}.", remedy)
    return {name: _definition(name) for name in names}


def _table(name: OpName) -> dict[str, OpDef]:
    return user_ops if name.custom else builtin_ops


def _definition(name: OpName) -> OpDef:
    limits.ORDER.check(name.order)
    definition = _table(name)[name.name]
    for _ in range(name.order):
        definition = definition.grad_op
    return definition
