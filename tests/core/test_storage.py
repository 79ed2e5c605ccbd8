"""`save` and `load`: whole programs come back, and nothing else does."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fluidnb as fl
from fluidnb.registry import user_ops
from fluidnb.storage import load, save
from tests.core import version_1, version_1_ops
from tests.core.random_programs import random_program
from tests.core.support import assert_gradients, normal, refused, run, snapshot
from tests.core.test_custom_ops import define_cube


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fluidnb"


def reloaded(program, path):
    save(program, path)
    return load(path)


def links(program):
    """What the listing leaves out, with names in place of objects."""

    def name(item):
        if isinstance(item, fl.Operator):
            item = item.outputs[0]
        return None if item is None else item.name

    def names(items):
        return [*map(name, items)]

    ops = [
        (
            (op.role, op.scope, op.source.place, op.source.line, names([op.forward, op.origin])),
            (op.backward and program.passes.index(op.backward), op.body and op.body.reads),
        )
        for op in program.blocks[0].walk()
    ]
    passes = [
        (
            (name(p.loss), set(names(p.reach)), set(names(p.path)), p.superseded),
            {name(v): name(g) for v, g in p.gradients.items()},
            {name(v): [*map(names, shares)] for v, shares in p.contributions.items()},
            [(d.kind, name(d.op), names(d.added), d.reason) for d in p.log],
            p.rules,
        )
        for p in program.passes
    ]
    variables = {n: (v.weak, name(v.origin), v.block.idx) for n, v in program.variables.items()}
    return ops, passes, variables, [block.forward and block.forward.idx for block in program.blocks]


def test_a_loaded_program_is_whole(path):
    program = version_1.build()
    loaded = reloaded(program, path)
    assert snapshot(loaded) == snapshot(program)
    assert links(loaded) == links(program)
    first = path.read_bytes()
    save(loaded, path)
    assert path.read_bytes() == first


def test_continuing_gives_the_same_losses_as_an_unbroken_run(path):
    program = version_1.build()
    loaded = reloaded(program, path)
    before = snapshot(loaded)
    assert fl.optimizer.Adam(0.05).minimize(loaded.var("loss")) is loaded.var("update")
    with loaded, fl.name_scope("cell"):
        assert fl.parameter("b", (3,), "float64") is loaded.var("cell/b")
    assert snapshot(loaded) == before
    assert version_1.train(loaded, 5) == version_1.train(program, 5)


def test_the_version_1_file_gives_its_recorded_results():
    program = load(version_1.PATH)
    evaluated = run(program.var("loss"), version_1.FEED)
    np.testing.assert_allclose([evaluated, *version_1.train(program, 3)], version_1.RECORDED, 1e-12)
    assert fl.append_backward(program.var("loss"))[0][1] is program.var("cell/w@GRAD")


def test_every_op_means_what_it_did_in_version_1():
    version_1_ops.define_scaled()
    program = load(version_1_ops.PATH)
    feed, expected = (version_1_ops.stored(program, folder) for folder in ("feed", "result"))
    assert len(expected) > 300
    found = fl.Executor(backend="numpy").run(program, feed, [*expected], training=True)
    for (name, wanted), value in zip(expected.items(), found, strict=True):
        tolerance = 1e-9 if wanted.dtype == np.float64 else 1e-5
        np.testing.assert_allclose(value, wanted, tolerance, tolerance, err_msg=name, strict=True)


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_random_programs_can_be_differentiated_further_after_loading(path, seed):
    case = random_program(seed)
    gradient = fl.gradients(case.loss, ["w"])[0]
    loaded = reloaded(case.program, path)
    np.testing.assert_array_equal(
        run(loaded.var(gradient.name), case.feed), run(gradient, case.feed)
    )
    assert_gradients(loaded.var(gradient.name).sum(), case.feed)
    assert links(reloaded(loaded, path)) == links(loaded)


def test_bodies_are_stored_once(program, path):
    h = w = fl.parameter("w", (2,))
    for _ in range(5):
        h = fl.tanh(h)
    fl.gradients(h.sum(), [w])
    bodies = [op.body for op in reloaded(program, path).blocks[0].ops if op.type == "tanh_grad"]
    assert len(bodies) == 5 and len(set(bodies)) == 1


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_arrays_come_back_exactly(program, path, dtype, shape):
    array = np.abs(normal(*shape[::-1]) * 9).astype(dtype).T
    fl.state("状態 <b>", array, dtype=dtype)
    fl.identity(fl.constant(array, dtype)).named("c")
    loaded = reloaded(program, path)
    for name in ("状態 <b>", "c"):
        np.testing.assert_array_equal(run(loaded.var(name)), array, strict=True)
    assert loaded.var("状態 <b>").value.dtype is np.dtype(dtype)  # NumPy's fast paths need it


def test_attributes_come_back_exactly(program, path):
    @fl.op(shape=lambda x, **attrs: x.shape)
    def anything(xp, x, **attrs):
        return x

    x = fl.data("x", ("n",))
    attrs = {"real": 0.1, "edge": (-0.0, np.inf, 2**64 - 1, -(2**63), True, 1, None, "", ())}
    attrs |= {"key": (..., slice(1, x.shape[0] // 2, -1)), "types": (np.dtype("i1"), np.float16)}
    attrs |= {"nested": {"a": {"b": np.array([1j])}}}
    y = anything(x, **attrs)
    assert repr(reloaded(program, path).var(y.name).op.attrs) == repr(attrs)
    anything(x, function=print)
    with refused("`function` of `anything`", "builtin_function"):
        save(program, path)


def test_a_file_holds_no_path_and_no_source_text(program, path):
    fl.append_backward(define_cube()(fl.parameter("w", ())))  # a private remark
    loaded, content = reloaded(program, path), path.read_bytes()
    assert os.path.dirname(__file__).encode() not in content and b"private remark" not in content
    assert b"/" not in b"".join(op.source.file.encode() for op in loaded.blocks[0].ops)
    assert str(loaded.blocks[0].ops[0].source).startswith("test_storage.py, line ")


def test_custom_ops_are_found_by_name_and_not_run(program, path):
    calls = []

    def kernel(xp, x):
        calls.append(x)
        return x + 1

    w = fl.parameter("w", value=2.0)
    y = fl.op(kernel, name="tanh")(define_cube()(w))
    save(program, path)
    user_ops.clear()
    with refused("`cube`, `tanh`", "@fl.op"):
        load(path)
    define_cube()
    fl.op(lambda xp, a, b: a, name="tanh")
    with refused("`tanh`", "1 input(s)", "tanh(a, b)"):
        load(path)
    fl.op(kernel, name="tanh")
    calls.clear()
    loaded = load(path)
    assert not calls
    assert run(loaded.var(y.name)) == 9


def test_a_gradient_saved_under_another_rule_is_stale(program, path):
    loss = define_cube(factor=2)(fl.parameter("w", value=2.0))
    fl.append_backward(loss)
    assert run(reloaded(program, path).var("w@GRAD")) == 8
    define_cube(factor=3)
    loaded = load(path)
    with refused("`cube`", "has changed"):
        run(loaded.var("w@GRAD"))
    loaded.append_backward(loss.name)
    assert run(reloaded(loaded, path).var("w@GRAD")) == 12


def test_an_overridden_gradient_with_a_loop_in_its_rule(program, path):
    def rule(dy, y, x):
        return fl.while_loop(lambda s: s < 50, lambda s: s * x, dy)

    w = fl.parameter("w", value=2.0)
    with fl.override_gradient("exp", rule):
        (first,) = fl.gradients(fl.exp(w), [w])
    (second,) = fl.gradients(first, [w])
    loaded = reloaded(program, path)
    assert run([loaded.var(first.name), loaded.var(second.name)]) == [64, 192]


def test_what_cannot_be_saved(program, path):
    x = fl.data("x", ())
    with refused("inside a step"):
        fl.cond(True, lambda: save(program, path), lambda: x)
    with refused("Program first"):
        save(path, program)
    with refused("string or a Path"):
        save(program, 1)
    for target in (path.parent, path / "no" / "folder"):
        with refused("Cannot save"):
            save(program, target)
    fl.op(lambda xp, x: x)(x)
    with refused("one-off", "fl.op(lambda xp, x: x)(x)"):
        save(program, path)
    assert not os.listdir(path.parent)
