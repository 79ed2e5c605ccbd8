import pytest

import fluidnb as fl
from fluidnb.registry import user_ops


@pytest.fixture
def program():
    """An open program."""
    with fl.Program() as program:
        yield program


@pytest.fixture(autouse=True)
def own_custom_ops():
    """Each test starts with no custom ops, and leaves those of other tests as they were."""
    before = dict(user_ops)
    user_ops.clear()
    yield
    user_ops.clear()
    user_ops.update(before)
