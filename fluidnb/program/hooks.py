"""The way from a variable's operators and a program's methods to the later layers.

`fluidnb/__init__.py` fills these in, so that this layer imports nothing above it.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from fluidnb.program.errors import Error

ops: ModuleType
append_backward: Callable[..., Any]
views: Callable[[], ModuleType]  # a function, because drawing libraries load on first use

open_programs: ContextVar[tuple[Any, ...]] = ContextVar("open programs", default=())
_methods: list[Any] = []

_SPELLINGS = {
    "backward": "fl.append_backward(loss)",
    "grad": "fl.gradients(loss, [x])",
    "detach": "fl.stop_gradient(x)",
    "requires_grad": "x.stop_gradient",
    "view": "x.reshape(shape)",
    "permute": "x.transpose(axes)",
    "unsqueeze": "fl.expand_dims(x, axis)",
    "float": 'x.astype("float32")',
    "dim": "x.ndim",
    "mse_loss": "fl.mean(fl.squared_error(prediction, target))",
    **dict.fromkeys(("cat", "concat"), "fl.concatenate(arrays, axis)"),
    **dict.fromkeys(("array", "asarray", "tensor"), "fl.constant(value)"),
    **dict.fromkeys(("random", "randn"), "fl.random_normal(shape)"),
    "nn": "fl.layers",
    "optim": "fl.optimizer",
}


def install(
    library: ModuleType, backward: Callable[..., Any], load_views: Callable[[], ModuleType]
) -> None:
    global ops, append_backward, views
    ops, append_backward, views = library, backward, load_views
    for method in _methods:
        function = op(method.__name__)
        method.__doc__, method.__signature__ = function.__doc__, inspect.signature(function)


def op(name: str) -> Any:
    """The op that stands for an operator or a NumPy function, such as "add" or "linalg.inv"."""
    family, _, last = name.rpartition(".")
    function = getattr(getattr(ops, family, None) if family else ops, last, None)
    if not callable(function):
        raise Error(
            f"NumPy's `{name}` has no op, so it cannot take a variable or a named size.",
            "Write it with fluidnb's ops, or define an op for it with @fl.op.",
        )
    return function


def spelling(name: str) -> str:
    """How to write what PyTorch or NumPy calls `name`; empty if there is no such thing."""
    ours = _SPELLINGS.get(name) or (name in ops.PUBLIC and f"fl.{name}(x)")
    return f"Write `{ours}`." if ours else ""


def as_method(name: str) -> Callable[..., Any]:
    """An op as a variable's method, with the op's own help."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return op(name)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    _methods.append(method)
    return method
