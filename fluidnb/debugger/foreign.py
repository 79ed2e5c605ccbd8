"""What the debugger knows about ops that call another library, such as captured PyTorch calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from fluidnb.program import Operator, Program
from fluidnb.registry import OpDef


@dataclass(eq=False, repr=False)
class ForeignOpDef(OpDef):
    opaque: ClassVar[bool] = True
    like: str = ""  # the built-in op that it corresponds to
    pointwise: bool = False
    is_custom: bool = False  # probed like a user's kernel, for repeatability and precision
    cause: str = ""  # what usually makes it give a NaN, if the general advice does not fit
    readable: Callable[[], OpDef | None] = lambda: None  # the same op, written with ours
    wording: Mapping[str, str] = field(default_factory=dict)  # our advice, in the library's terms


def meaning(op: Operator) -> str:
    """The type of the built-in op that this one is or corresponds to; empty if there is none."""
    definition = op.definition
    if isinstance(definition, ForeignOpDef):
        return definition.like
    return definition.type if definition.builtin else ""


def traceable(op: Operator) -> OpDef | None:
    """An op's definition, in a form whose kernel and rule can be traced."""
    definition = op.definition.current
    return definition.readable() if isinstance(definition, ForeignOpDef) else definition


def reworded(op: Operator, advice: str) -> str:
    if isinstance(op.definition, ForeignOpDef):
        for ours in sorted(op.definition.wording, key=len, reverse=True):
            advice = advice.replace(ours, op.definition.wording[ours])
    return advice


def caveats_of(program: Program) -> list[str]:
    """How an imported program is known to differ from its model. Every report repeats them."""
    found: list[str] = program.cache.setdefault(caveats_of, [])
    return found
