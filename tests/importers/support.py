"""Shared by the tests of from_torch."""

import importlib
import inspect
import os
import warnings

import numpy as np
import pytest

import fluidnb as fl

torch = importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")


def capture(fn, *args, **kwargs):
    """from_torch, where a mismatch with PyTorch is a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        return fl.from_torch(fn, *args, **kwargs)


def assert_like_eager(fn, *args, parameters, tolerance=1e-5):
    """Capture, run with the executor, and compare with an eager run from the same random state."""
    loss, feed = capture(fn, *args)
    pairs = [(p, g) for p, g in fl.append_backward(loss) if g is not None]
    value, *found = fl.Executor().run(loss.program, feed, [loss, *(g for _, g in pairs)])
    ours = {p.name: g for (p, _), g in zip(pairs, found, strict=True)}
    expected = fn(*args)
    wanted = {name: p for name, p in dict(parameters).items() if p.requires_grad}
    gradients = torch.autograd.grad(expected, [*wanted.values()], allow_unused=True)
    np.testing.assert_allclose(value, expected.item(), tolerance, tolerance)
    assert ours.keys() == {name for name, g in zip(wanted, gradients, strict=True) if g is not None}
    for name, gradient in zip(wanted, gradients, strict=True):
        if gradient is not None:
            np.testing.assert_allclose(ours[name], gradient, tolerance, tolerance, err_msg=name)
    return loss, feed


def line_of(code, text):
    lines, start = inspect.getsourcelines(code)
    return start + next(i for i, line in enumerate(lines) if text in line)


def kinds(report):
    return [finding.kind for finding in report.findings if finding.severity != "note"]


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return dy * (s + x * s * (1 - s))


class BadSwish(Swish):
    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * torch.sigmoid(x)
