"""A test that takes `cupy` runs twice: on the stand-in (`cuda_source`), and on a card (`gpu`)."""

import functools
import os
import shutil
import sys

import pytest

import fluidnb as fl
from tests.cuda.stand_in import HostCupy


@functools.cache
def _real_cupy():
    """CuPy, or why it cannot be used."""
    try:
        fl.Executor("cuda")
    except fl.DeviceError as error:
        return error.problem
    return sys.modules["cupy"]


@pytest.fixture
def stand_in(monkeypatch):
    if not os.environ.get("CI") and not (shutil.which("g++") and sys.platform == "linux"):
        pytest.skip("needs g++ on Linux")
    monkeypatch.setitem(sys.modules, "cupy", cupy := HostCupy())
    yield cupy
    cupy.check_margins()


@pytest.fixture
def card():
    if isinstance(cupy := _real_cupy(), str):
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)(cupy)
    return cupy


@pytest.fixture(
    params=[
        pytest.param("stand_in", marks=pytest.mark.cuda_source),
        pytest.param("card", marks=pytest.mark.gpu),
    ]
)
def cupy(request):
    return request.getfixturevalue(request.param)
