"""Which variables lie between the loss and the wanted ones, and where a path is cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fluidnb.program import Operator, Variable
from fluidnb.program.errors import called
from fluidnb.registry import OpDef
from fluidnb.registry.rules import rule_in_force

if TYPE_CHECKING:
    from fluidnb.backward.sweep import Sweep


class BlockOpDef(OpDef, ABC):
    """An op that runs sub-blocks. Its links make the whole program one graph, with cycles."""

    has_blocks = True

    @abstractmethod
    def sources(self, op: Operator, variable: Variable) -> Sequence[Variable]:
        """Where the value of one of the op's outputs, or of its blocks' inputs, comes from."""

    @abstractmethod
    def controls(self, op: Operator) -> Sequence[Variable]:
        """The variables that decide what runs. No gradient flows to them."""

    @abstractmethod
    def differentiate(self, sweep: Sweep, op: Operator) -> None:
        """Add the op's grad op, and contribute its outputs to the gradients of the inputs."""


def producer(variable: Variable) -> Operator | None:
    return variable.block.owner if variable.kind == "input" else variable.op


def value_sources(variable: Variable) -> Sequence[Variable]:
    """Every variable that this one is computed from."""
    if (op := producer(variable)) is None:
        return ()
    if isinstance(definition := op.definition, BlockOpDef):
        return [*definition.sources(op, variable), *definition.controls(op)]
    return op.inputs


def passes_gradient(op: Operator) -> bool:
    return op.definition.differentiable or rule_in_force(op.definition) is not None


def gradient_sources(variable: Variable) -> Sequence[Variable]:
    if (op := producer(variable)) is None:
        return ()
    if op.blocks and isinstance(definition := op.definition, BlockOpDef):
        return definition.sources(op, variable)
    return op.inputs if passes_gradient(op) else ()


class Stops(NamedTuple):
    """The variables that take no gradient: flagged or listed, unless asked for by name."""

    listed: Collection[Variable] = frozenset()
    requested: Collection[Variable] = frozenset()

    def hold(self, variable: Variable) -> bool:
        if variable in self.requested:
            return False
        if variable.stop_gradient or variable in self.listed:
            return True
        return variable.origin is not None and self.hold(variable.origin)


class Paths(NamedTuple):
    reach: frozenset[Variable]  # what a gradient can flow to from the roots
    path: frozenset[Variable]  # those of them that lead on to a target


def find_paths(roots: Iterable[Variable], targets: Iterable[Variable], stops: Stops) -> Paths:
    """Decide by reachability, so that one dead use of a variable never cuts a live one."""
    users: defaultdict[Variable, list[Variable]] = defaultdict(list)
    todo = [root for root in roots if root.is_float and not stops.hold(root)]
    reach = set(todo)
    while todo:
        variable = todo.pop()
        for source in gradient_sources(variable):
            if source in reach or (source.is_float and not stops.hold(source)):
                users[source].append(variable)
                if source not in reach:
                    reach.add(source)
                    todo.append(source)
    path = reach.intersection(targets)
    todo = list(path)
    while todo:
        for user in users.get(todo.pop(), ()):
            if user not in path:
                path.add(user)
                todo.append(user)
    return Paths(frozenset(reach), frozenset(path))


class Cut(NamedTuple):
    op: Operator | None  # where the gradient stops; None if no op is to blame
    reason: str
    connected: bool = True  # whether the loss's value depends on the variable at all


def find_cut(loss: Variable, target: Variable, flowing: Collection[Variable], stops: Stops) -> Cut:
    """Why `target` has no gradient, given the variables in `flowing` that have one."""
    user_of: dict[Variable, Variable | None] = {loss: None}
    todo = deque([loss])
    while todo and target not in user_of:
        variable = todo.popleft()
        for source in value_sources(variable):
            if source not in user_of:
                user_of[source] = variable
                todo.append(source)
    if target not in user_of:
        return Cut(None, f"`{called(loss)}` is not computed from it", connected=False)
    dry, blocked = target, None
    # Stop early where floats first become integers: that op is the cause, not the way back.
    while dry.is_float and (user := user_of[dry]) is not None and user not in flowing:
        if user.is_float and user.op and not passes_gradient(user.op):
            blocked = dry
        dry = user
    if not dry.is_float and blocked is not None:  # it was cut while still a float
        dry = blocked
    if dry.is_float and stops.hold(dry):
        how = "is in no_grad_set" if dry in stops.listed else "has stop_gradient set"
        where = f" ({dry.op.source})" if dry.op else ""
        return Cut(dry.op, f"`{called(dry)}` {how}{where}")
    if not dry.is_float:
        where = f" from `{dry.op.type}` ({dry.op.source})" if dry.op else ""
        return Cut(dry.op, f"the path goes through `{called(dry)}`, which is {dry.dtype}{where}")
    op = producer(user_of[dry] if dry is not loss else loss)  # type: ignore[arg-type]
    assert op is not None
    return Cut(op, f"`{op.type}` passes no gradient to `{called(dry)}` ({op.source})")
