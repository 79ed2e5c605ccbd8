"""Models from other frameworks, as programs."""

from __future__ import annotations

import importlib.util
from typing import Any

from fluidnb.importers.paddle import from_paddle, open_program
from fluidnb.program import Array, Error, Variable

__all__ = ["from_paddle", "from_torch", "open_program"]


def from_torch(fn: Any, /, *args: Any, **kwargs: Any) -> tuple[Variable, dict[str, Array]]:
    """Run a PyTorch module or function that returns a scalar loss, and give `(loss, feed)`.

    Each call that it makes becomes an op whose kernel and gradient call PyTorch, custom
    `autograd.Function`s included. The tensors among the arguments become the feed. The module,
    its gradients and buffers, and the random state are left as they were.
    """
    if importlib.util.find_spec("torch") is None:
        raise Error("from_torch needs PyTorch.", 'Install it with `pip install "fluidnb[torch]"`.')
    if not callable(fn):
        raise Error(
            f"from_torch takes a module or a function, but got {type(fn).__name__}.",
            "Pass what computes the loss, and then its arguments: `fl.from_torch(model, x, y)`.",
        )
    from fluidnb.importers.pytorch.capturing import capture

    return capture(fn, args, kwargs)
