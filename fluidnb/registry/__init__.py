"""Op and gradient registration. A grad op is an ordinary op, so it has a grad op too."""

from fluidnb.registry.definition import OpDef
from fluidnb.registry.rules import is_in_place, override_gradient
from fluidnb.registry.table import (
    builtin_ops,
    composite,
    grad_op_type,
    lookup,
    op,
    primitive,
    user_ops,
)

__all__ = [
    "OpDef",
    "builtin_ops",
    "composite",
    "grad_op_type",
    "is_in_place",
    "lookup",
    "op",
    "override_gradient",
    "primitive",
    "user_ops",
]


def __dir__() -> list[str]:
    return __all__
