import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fluidnb as fl
from tests.ops.cases import run

COUNT = 40_000
NOISE = 4 / COUNT**0.5  # four standard errors, for a variance of 1


def draws(build, seed=0, runs=1):
    with fl.Program(seed) as program:
        fetches = build()
    return np.concatenate([run(program, {}, fetches, training=True) for _ in range(runs)])


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 1])
def test_dropout_zeroes_its_share_and_scales_the_rest(rate):
    (y,) = draws(lambda: [fl.dropout(fl.ones(COUNT), rate)])
    assert np.mean(y == 0) == pytest.approx(rate, abs=NOISE / 2)
    assert_allclose(y[y != 0] * (1 - rate), 1, rtol=1e-6)


def test_uniform_and_normal_draws_have_their_moments():
    u, n = draws(lambda: [fl.random_uniform(COUNT), fl.random_normal(COUNT)])
    assert u.min() >= 0 and u.max() < 1
    assert_allclose(np.histogram(u, 10, (0, 1))[0] / COUNT, 0.1, atol=NOISE / 3)
    assert_allclose([n.mean(), n.std(), np.mean(n**4) / 10], [0, 1, 0.3], atol=NOISE)


def test_draws_are_independent_across_ops_steps_runs_seeds_and_neighbours():
    def build():
        steps, _ = fl.recurrent(lambda _, h: (fl.random_uniform(COUNT), h), fl.arange(2), 0.0)
        return [fl.random_uniform(COUNT), fl.random_uniform(COUNT), *steps]

    rows = np.concatenate([draws(build, seed, runs=2) for seed in (0, 1)])
    rows = np.concatenate([rows, np.roll(rows[:2], 1, axis=1)])
    assert_allclose(np.corrcoef(rows), np.eye(len(rows)), atol=NOISE)
    assert_array_equal(draws(build, runs=2), rows[:8])
