import importlib
import os

import pytest


@pytest.fixture(autouse=True)
def compile_everything(monkeypatch):
    """Even regions too small to pay."""
    importlib.import_module("llvmlite") if os.environ.get("CI") else pytest.importorskip("llvmlite")
    monkeypatch.setattr("fluidnb.executor.fusion.regions._FEWEST_OPS", 1)


@pytest.fixture
def threaded(monkeypatch):
    monkeypatch.setattr("fluidnb.executor.native.phases._SHARE_KERNEL", 1e-9)
    monkeypatch.setattr("fluidnb.executor.native.phases._WAKE_THREADS", 0)
    monkeypatch.setattr("fluidnb.executor.native.threads.thread_count", lambda: 3)


@pytest.fixture
def retarget(monkeypatch):
    """Compile for a lesser x86-64 processor, which this one can stand in for."""
    from fluidnb.executor.native.target import Target, host

    def choose(cpu, features):
        if not all(f"{feature}," in host().features + "," for feature in features.split(",")):
            pytest.skip(f"this processor cannot run code for {cpu}")
        target = Target(host().triple, cpu, features)
        monkeypatch.setattr("fluidnb.executor.native.compiling.host", lambda: target)

    return choose
