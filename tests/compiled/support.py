import fluidnb as fl
from fluidnb.executor.feeding import read_feed
from tests.core.agreement import assert_close

NUMPY, COMPILED = fl.Executor(backend="numpy"), fl.Executor(backend="compiled")
LESSER = [("haswell", "+avx2,+fma"), ("x86-64", "+sse2")]


def native(program, feed, fetches, training=None):
    """The compiled results. Unlike the executor, this does not fall back to NumPy."""
    plan, fed = COMPILED.plan(program, fetches, training), read_feed(program, feed)
    taps = [lambda steps, value: value] * len(plan.lowered.tracked)
    return plan.run(fed, taps, function=plan.compiled(fed))[: len(fetches)]


def assert_same(program, feed, fetches, training=None):
    found = native(program, feed, fetches, training)
    assert_close(found, NUMPY.run(program, feed, fetches, training))
