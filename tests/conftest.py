import importlib
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def torch():
    """PyTorch. Without it, the tests that compare with it are skipped, but in CI they fail."""
    return (
        importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")
    )
