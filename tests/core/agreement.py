"""How close a faster path must come to the reference path."""

import numpy as np

import fluidnb as fl


def assert_close(found, expected):
    narrow = any(value.dtype == "float32" for value in expected)
    tolerance = 2e-4 if narrow else 1e-10
    for ours, wanted in zip(found, expected, strict=True):
        ours = np.asarray(ours)
        assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
        scale = 1 + np.abs(wanted[np.isfinite(wanted)] * 1.0).max(initial=0)
        np.testing.assert_allclose(ours, wanted, tolerance, tolerance * scale)


def with_gradients(loss):
    return [loss, *(g for _, g in fl.append_backward(loss) if g is not None)]


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)
