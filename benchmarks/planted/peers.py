"""The chains under PyTorch's and JAX's own checkers, with their default settings.

Each function says whether the checker passed.
"""

import functools
import warnings

import numpy as np

from benchmarks.planted.chains import OPS, loss_of, namespace
from benchmarks.planted.faults import FAULTS


def _scan(step, data, h):
    return functools.reduce(lambda h, x: step(x, h), data, h)


def _gradients(chain, xp, right, dy, inputs):
    return tuple(FAULTS[chain.fault](xp, right, dy, inputs) if chain.fault else right(dy))


def torch_passes(chain):
    import torch

    def constant(array, dtype):
        return torch.tensor(array, dtype=dtype)

    xp = namespace(torch, dropout=torch.nn.functional.dropout, constant=constant, scan=_scan)
    function = functools.partial(OPS[chain.steps[chain.place][0]][1], xp)

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            context.save_for_backward(*inputs)
            return function(*inputs)

        @staticmethod
        def backward(context, dy):
            inputs = context.saved_tensors

            def right(dy):
                return torch.autograd.functional.vjp(function, inputs, dy)[1]

            return _gradients(chain, xp, right, dy, inputs)

    def loss(*weights):
        torch.manual_seed(0)  # as a careful user would, to hold the dropout masks
        return loss_of(chain, xp, weights, torch.tensor(chain.data), Own.apply)

    weights = [torch.tensor(w, requires_grad=True) for w in chain.weights]
    with warnings.catch_warnings(action="ignore"):  # about float32
        return torch.autograd.gradcheck(loss, weights, raise_exception=False)


def jax_passes(chain):
    import jax
    import jax.numpy as jnp
    from jax.test_util import check_grads

    jax.config.update("jax_enable_x64", True)

    def dropout(x, rate):
        return x * (np.random.default_rng(0).random(x.shape) >= rate) / (1 - rate)

    xp = namespace(jnp, dropout=dropout, constant=jnp.asarray, scan=_scan)
    function = functools.partial(OPS[chain.steps[chain.place][0]][1], xp)
    own = jax.custom_vjp(lambda *inputs: function(*inputs))
    own.defvjp(
        lambda *inputs: (function(*inputs), inputs),
        lambda inputs, dy: _gradients(chain, xp, jax.vjp(function, *inputs)[1], dy, inputs),
    )

    def loss(*weights):
        return loss_of(chain, xp, [*map(jnp.asarray, weights)], jnp.asarray(chain.data), own)

    try:
        check_grads(loss, chain.weights, order=1, modes=["rev"])
    except AssertionError:
        return False
    return True
