"""Build computation graphs, generate their backward passes, and debug their gradients.

    with fl.Program() as program:
        x = fl.data("x", ("batch", 3))
        loss = fl.mean(fl.tanh(x @ fl.parameter("w", (3,))) ** 2)

    fl.append_backward(loss)                    # adds the grad ops
    fl.Executor().run(program, {"x": rows}, [loss, "w@GRAD"])
    fl.train(loss, {"x": rows}, fl.optimizer.Adam(1e-2), epochs=10)
    fl.debug(loss, {"x": rows})                 # trace, check and diagnose in one view

Array ops have NumPy's names and arguments. See also fl.layers, fl.op, fl.recurrent and fl.save.
"""

import importlib as _importlib

from fluidnb import layers, ops, optimizer, registry
from fluidnb.backward import append_backward, gradients
from fluidnb.control_flow import cond, recurrent, sequence_mask, while_loop
from fluidnb.debugger import Finding, Report, Trace, check_gradients, check_op, diagnose, trace
from fluidnb.executor import Executor, compare_devices
from fluidnb.importers import from_paddle, from_torch
from fluidnb.layers import initializers
from fluidnb.ops import linalg
from fluidnb.program import (
    Block,
    DeviceError,
    Error,
    FeedError,
    FileError,
    GradientError,
    Operator,
    Program,
    RunError,
    ShapeError,
    Variable,
)
from fluidnb.program import hooks as _hooks
from fluidnb.program.declare import data, name_scope, parameter, state
from fluidnb.registry import op, override_gradient
from fluidnb.storage import load, save
from fluidnb.training import train

__version__ = "0.1.0"

# Editors and type checkers read these from `__init__.pyi`, which docs/generate_ops.py writes.
globals().update(ops.PUBLIC)

_hooks.install(ops, append_backward, lambda: _importlib.import_module("fluidnb.views"))

_MODULES = ("initializers", "layers", "linalg", "optimizer", "registry")
__all__ = [
    *_MODULES,
    *(name for name, value in globals().items() if callable(value) and name[0] != "_"),
]


def __getattr__(name: str) -> object:
    """The views load on first use, with the widget libraries that they need."""
    if name in ("views", "debug"):
        return _hooks.views() if name == "views" else _hooks.views().debug
    raise AttributeError(
        f"module 'fluidnb' has no attribute {name!r}. {_hooks.spelling(name)}".strip()
    )


def __dir__() -> list[str]:
    return [*__all__, "debug", "views", "__version__"]
