"""Ops that depend on the run or outlast it. The executor carries them out itself."""

from typing import Any

from fluidnb.ops.shapes import same
from fluidnb.program import Type
from fluidnb.program.types import BOOL
from fluidnb.registry import OpDef, primitive
from fluidnb.registry.table import register


@primitive(lambda: Type((), BOOL))
def is_training(xp: Any) -> Any:
    """Whether this run is in training mode"""
    return xp.asarray(False)  # lowering puts the answer in place of this kernel


@primitive(same, promote="none", differentiable=False, public=False)
def track(xp: Any, average: Any, sample: Any, *, momentum: float) -> Any:
    """The average as it is. An update in training stores this kernel's result"""
    return momentum * average + (1 - momentum) * sample.astype(average.dtype)


# update(loss, *variables, *their next values): fetching it stores them, and returns the loss.
update = register(OpDef("update", differentiable=False, public=False))
