import numpy as np

import fluidnb as fl
from fluidnb.executor.feeding import read_feed

NUMPY, COMPILED = fl.Executor(backend="numpy"), fl.Executor(backend="compiled")
LESSER = [("haswell", "+avx2,+fma"), ("x86-64", "+sse2")]


def native(program, feed, fetches, training=None):
    """The compiled results. Unlike the executor, this does not fall back to NumPy."""
    plan, fed = COMPILED.plan(program, fetches, training), read_feed(program, feed)
    taps = [lambda steps, value: value] * len(plan.lowered.tracked)
    return plan.run(fed, taps, function=plan.compiled(fed))[: len(fetches)]


def assert_same(program, feed, fetches, training=None):
    found = native(program, feed, fetches, training)
    expected = NUMPY.run(program, feed, fetches, training)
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
