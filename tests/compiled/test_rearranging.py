"""Random chains of views, indexing, joins and reductions: fusion must get every stride right."""

import pytest

import fluidnb as fl
from fluidnb.executor.runtime import LeaveToNumpy
from tests.compiled.support import NUMPY, assert_same
from tests.core.rearranging import rearrangement


@pytest.mark.parametrize("seed", [*range(70), 211, 230, 558])
def test_random_rearrangements(seed, request):
    if seed % 2:
        request.getfixturevalue("threaded")
    program, fetches, first, feed = rearrangement(seed)
    assert_same(program, first, fetches)
    # The same code, on other sizes; wherever NumPy refuses them, it must stand down.
    try:
        expected = NUMPY.run(program, feed, fetches)
    except fl.Error:
        with pytest.raises(fl.Error):
            fl.Executor(backend="compiled").run(program, feed, fetches)
        return
    try:
        assert_same(program, feed, fetches)
    except LeaveToNumpy:
        assert seed % 3 == 0 or not expected[0].size  # only a shorter axis can come out empty
