import numpy as np
import pytest

import fluidnb as fl
from tests.compiled.support import COMPILED, NUMPY
from tests.core.agreement import normal


@pytest.fixture
def training():
    with fl.Program() as program:
        y, _ = fl.layers.lstm(fl.data("x", ("time", "batch", 4)), 8)
    return program, {"x": normal(5, 2, 4)}, [fl.optimizer.Adam().minimize(fl.mean(y))]


@pytest.mark.parametrize("exe", [NUMPY, COMPILED], ids=["numpy", "compiled"])
def test_a_profile_covers_the_users_ops_and_updates_nothing(exe, training):
    program = training[0]
    before = [w.value for w in program.parameters]
    profile = exe.profile(*training)
    timed = {op for row in profile for op in row.ops}
    assert timed <= set(program.blocks[0].walk())
    assert {"matmul", "sigmoid", "tanh_grad", "adam"} <= {op.type for op in timed}
    assert (max(len(row.ops) for row in profile) > 1) == (exe is COMPILED)
    assert "test_inspection.py, line" in str(profile)
    assert all(w.value is value for w, value in zip(program.parameters, before, strict=True))


def test_the_lowered_program_shows_what_was_fused_hoisted_and_done_in_place(training):
    def ops(exe):
        return list(exe.lowered(*training).blocks[0].walk())

    assert ("exp", "in place, of sigmoid") in {(op.type, op.outputs[0].label) for op in ops(NUMPY)}
    assert {op.scope for op in ops(NUMPY)} == {(), ("hoisted",)}
    assert sum(op.type == "matmul" and op.scope == ("hoisted",) for op in ops(NUMPY)) == 3
    fused = {}
    for op in ops(COMPILED):
        fused.setdefault(op.scope, set()).add(op.type)
    assert any({"exp", "tanh", "multiply"} <= types for scope, types in fused.items() if scope)


def test_the_lowered_program_draws(training):
    pytest.importorskip("graphviz")
    assert "fused kernel" in COMPILED.lowered(*training).to_svg()
    assert np.isfinite(COMPILED.run(*training)[0])
