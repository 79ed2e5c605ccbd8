"""Primitives whose kernel is the NumPy function of the same name."""

import sys
from typing import Any

from fluidnb.ops.shapes import elementwise
from fluidnb.registry import OpDef, primitive
from fluidnb.registry.definition import Function


def unary(name: str, doc: str, shape: Function = elementwise, **traits: Any) -> OpDef:
    def kernel(xp: Any, x: Any, out: Any = None) -> Any:
        return getattr(xp, name)(x, out=out)

    return _define(name, doc, kernel, shape, {"promote": "to_float"} | traits)


def binary(name: str, doc: str, shape: Function = elementwise, **traits: Any) -> OpDef:
    def kernel(xp: Any, a: Any, b: Any, out: Any = None) -> Any:
        return getattr(xp, name)(a, b, out=out)

    return _define(name, doc, kernel, shape, {"promote": "all"} | traits)


def _define(
    name: str, doc: str, kernel: Function, shape: Function, traits: dict[str, Any]
) -> OpDef:
    kernel.__doc__ = doc
    kernel.__module__ = sys._getframe(2).f_globals["__name__"]  # the family that defines it
    return primitive(shape, name, elementwise=True, ufunc=True, **traits)(kernel)
