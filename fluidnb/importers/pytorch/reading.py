"""A custom autograd.Function, read as ops of ours, so that a check can say what to change in it.

Its `forward` and `backward` are called on stand-ins that know the common tensor methods. The
debugger uses the result only if it gives PyTorch's own numbers.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import partial, partialmethod
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from fluidnb import ops
from fluidnb.importers.pytorch.preserving import leaving_no_mark
from fluidnb.importers.pytorch.replaying import Replay, Slot
from fluidnb.importers.pytorch.tensors import items_in, mapped
from fluidnb.program import Variable
from fluidnb.registry import OpDef
from fluidnb.registry.kernels import may_differ

_PLAIN = (ModuleType, BuiltinFunctionType, int, float, str, type(None))
_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "shifts": "shift"}
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_SPELT_OTHERWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_OPERATORS, *_COMPARISONS)},
    **{name: getattr(operator, name) for name in ("neg", "invert", "getitem")},
    **dict.fromkeys(("clone", "detach", "contiguous"), lambda x: x),
    **dict.fromkeys(("float", "double", "to", "type_as"), lambda x, *like: x.astype("float64")),
    **dict.fromkeys(("mm", "bmm"), operator.matmul),
    **dict.fromkeys(("view", "reshape"), lambda x, *shape: x.reshape(*shape)),
    "div": operator.truediv,
    "t": ops.transpose,
    "transpose": ops.swapaxes,
    "unsqueeze": ops.expand_dims,
    "clamp": lambda x, min=None, max=None: ops.clip(x, min, max),
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "expand_as": lambda x, other: ops.broadcast_to(x, other.shape),
    "size": lambda x, axis=slice(None): x.shape[axis],
    "numel": lambda x: x.size,
    "dim": lambda x: x.ndim,
}


class _StandIn:
    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _call(func.__name__, *args, **kwargs or {})
        if inspect.isfunction(func) and (op := result.variable.op):
            op.source = op.source._replace(code=None)  # PyTorch's line, whose names are no use
        return result

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype", "T", "mT"):
            return _wrapped(getattr(self.variable, name))
        return partial(self._in_place if name.endswith("_") else self._method, name.rstrip("_"))

    def __setitem__(self, mask: _StandIn, value: Any) -> None:
        self._in_place("masked_fill", mask, value)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return _call(name, self, *args, **kwargs)

    def _reflected(self, name: str, other: Any) -> Any:
        return _call(name, other, self)

    def _in_place(self, name: str, *args: Any, **kwargs: Any) -> _StandIn:
        self.variable = _call(name, self, *args, **kwargs).variable
        return self


for _name in (*_OPERATORS, *_COMPARISONS, "neg", "abs", "invert", "getitem"):
    setattr(_StandIn, f"__{_name}__", partialmethod(_StandIn._method, _name))
for _name in _OPERATORS:
    setattr(_StandIn, f"__r{_name}__", partialmethod(_StandIn._reflected, _name))


def _wrapped(value: Any) -> Any:
    return _StandIn(value) if isinstance(value, Variable) else value


def _unwrapped(value: Any) -> Any:
    return value.variable if isinstance(value, _StandIn) else value


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped(_unwrapped, (args, kwargs))
    function = _SPELT_OTHERWISE.get(name) or ops.PUBLIC[name]
    return _wrapped(function(*args, **{_KEYWORDS.get(key, key): x for key, x in kwargs.items()}))


class _Context:
    def __init__(self, count: int) -> None:
        self.needs_input_grad = (True,) * count

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


def as_own_op(replay: Replay, input_names: list[str]) -> OpDef | None:
    """None if the Function can reach state of the user's, where it might leave a stand-in."""
    custom, (arguments, _) = replay.custom, replay.arguments
    forward, backward = inspect.unwrap(custom.forward), inspect.unwrap(custom.backward)
    has_setup = custom.setup_context is not torch.autograd.Function.setup_context
    functions = [forward, backward, *[custom.setup_context] * has_setup]
    is_plain = all(isinstance(x, (Slot, *_PLAIN)) for x in items_in(replay.arguments))
    if not is_plain or any(may_differ(function, _PLAIN) for function in functions):
        return None

    def run(inputs: tuple[Variable, ...]) -> tuple[_Context, tuple[_StandIn, ...]]:
        args, context = replay.filled([*map(_StandIn, inputs)])[0], _Context(len(arguments))
        result = forward(*[context] * (not has_setup), *args)
        if has_setup:
            custom.setup_context(context, args, result)
        return context, result if isinstance(result, tuple) else (result,)

    @leaving_no_mark(True)
    def kernel(xp: Any, *inputs: Variable, **attrs: Any) -> list[Variable]:
        return [output.variable for output in run(inputs)[1]]

    @leaving_no_mark(True)
    def rule(dy: Any, y: Any, *inputs: Variable) -> list[Variable | None]:
        context, results = run(inputs)
        for result, output in zip(results, y, strict=True):
            if result.variable.op is not None:
                result.variable = output  # so a saved output is the rule's argument
        found = backward(context, *map(_StandIn, dy))
        pairs = zip(arguments, found if isinstance(found, tuple) else [found], strict=False)
        by_input = {slot.index: _unwrapped(g) for slot, g in pairs if type(slot) is Slot}
        return [by_input.get(index) for index in range(len(inputs))]

    own = OpDef(replay.name, kernel, rule=rule, builtin=False, multiple=True, registered=False)
    own.input_names = input_names
    return own
