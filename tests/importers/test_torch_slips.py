"""A slip in a custom autograd.Function is explained like one in a rule of ours."""

import pytest

import fluidnb as fl
from tests.importers.support import torch

F = torch.nn.functional
EPSILON = 1e-5


class Ramp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        ctx.save_for_backward(input)
        return input.clamp(min=0)

    @staticmethod
    def backward(ctx, grad_output):
        (input,) = ctx.saved_tensors
        grad = grad_output.clone()
        grad[input > 0] = 0
        return grad


class Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.tanh(F.softplus(x))

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        t = F.softplus(x).tanh_()
        return g * (t + x * x.sigmoid() * (1 - t))


class Standardize(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        mu = x.mean(-1, keepdim=True)
        return scale * (x - mu) / ((x - mu).pow(2).mean(dim=-1, keepdim=True) + EPSILON).sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        spread = ((x - x.mean(-1, True)).square().mean(-1, True) + EPSILON).sqrt()
        return (ctx.scale * g - y * (g * y).mean(-1, True) / ctx.scale) / spread, None


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, g):
        return g


def finding_for(function):
    layer = torch.nn.Linear(4, 5)
    captured = fl.from_torch(lambda x: function(layer(x)).sin().mean(), torch.randn(6, 4))
    state = torch.get_rng_state()
    finding = fl.check_gradients(*captured).findings[0]
    assert torch.equal(state, torch.get_rng_state())
    return finding


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (Ramp.apply, "has `where(input > 0, 0, dy)` where it needs `where(input > 0, dy, 0)`"),
        (Mish.apply, "has `1 - t` where it needs `1 - t ** 2`"),
        (lambda x: Standardize.apply(x, 2.0), "treats `mu = mean(x, axis=-1, keepdims=True)` as"),
        (Binarize.apply, "as a straight-through estimator does"),
    ],
)
def test_the_slip_is_named(function, words):
    assert words in finding_for(function).headline


def test_a_function_that_keeps_a_log_gets_only_tensors_in_it():
    log = []

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            log.append(x)
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, g):
            return g * (1 - ctx.saved_tensors[0] ** 2)

    assert "has the input `x` where it needs the output" in finding_for(Logged.apply).headline
    assert all(isinstance(x, torch.Tensor) for x in log)


def test_a_method_that_means_something_else_here_gives_no_false_repair():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.var(-1, keepdim=True)  # PyTorch divides by n - 1, and NumPy by n

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * x.var(-1, keepdim=True) + (g * x).sum(-1, True) * x

    assert finding_for(Scaled.apply).mistake == "unknown"
