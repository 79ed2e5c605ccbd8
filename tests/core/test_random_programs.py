"""Random programs against an evaluation on plain NumPy, which has no graph and no memory plan."""

import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import fluidnb as fl
from fluidnb.backward.generate import generate
from fluidnb.backward.paths import Stops
from tests.core.random_programs import random_program
from tests.core.support import assert_gradients, run

seeds = st.integers(0, 2**32)


@settings(max_examples=80)
@given(seeds)
def test_running_in_place_changes_no_value(seed):
    case = random_program(seed, size=10)
    for array in (*case.feed.values(), *(w.value for w in case.program.parameters)):
        array.flags.writeable = False
    loss, values = case.reference()
    np.testing.assert_allclose(run(case.loss, case.feed), loss, 1e-10, 1e-12, equal_nan=False)
    found = run(case.values, case.feed)
    np.testing.assert_allclose(found, values, 1e-10, 1e-12, equal_nan=False)


@settings(max_examples=60)
@given(seeds)
def test_gradients_to_second_order(seed):
    case = random_program(seed)
    assert_gradients(case.loss, case.feed, order=2, value=lambda: case.reference()[0])


@settings(max_examples=30)
@given(seeds)
def test_gradients_are_the_same_when_every_value_is_kept(seed):
    case = random_program(seed, size=10, depth=1)
    gradients = [g for _, g in fl.append_backward(case.loss) if g is not None]
    everything = [v for op in case.program.blocks[0].ops for v in op.outputs]
    kept = run(gradients + everything, case.feed)
    for found, expected in zip(run(gradients, case.feed), kept, strict=False):
        np.testing.assert_allclose(found, expected, 1e-12, 1e-14, equal_nan=False)


@settings(max_examples=30)
@given(seeds)
def test_asking_for_more_gradients_changes_none(seed):
    case = random_program(seed)
    results = [v for v in case.program.variables.values() if v.kind in ("result", "input")]
    for variable in results:
        variable.stop_gradient = (
            variable is not case.loss and zlib.crc32(variable.name.encode()) % 9 == 0
        )
    few = {w: g for w, g in fl.append_backward(case.loss) if g is not None}
    everything = generate(case.loss, [*case.program.variables.values()], Stops()).gradients
    assert {w for w in case.program.parameters if w in everything} == few.keys()
    for w, gradient in few.items():
        np.testing.assert_allclose(*run([gradient, everything[w]], case.feed), 1e-12, 1e-14)
