"""The compiled path gives what the reference path gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fluidnb as fl
from benchmarks.book import MODELS
from fluidnb.executor.runtime import LeaveToNumpy
from tests.compiled.support import COMPILED, LESSER, NUMPY, assert_same, native
from tests.core.agreement import normal, with_gradients
from tests.core.random_programs import random_program
from tests.ops.cases import SIZES, Case, draw
from tests.ops.table import ROWS


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("place", range(len(ROWS)), ids=map(str, ROWS))
def test_op_table(place, dtype, request):
    """With named sizes on threads in one dtype, and fixed sizes in the other."""
    row, named = ROWS[place], (dtype == "float32") == (place % 2 == 0)
    if named:
        request.getfixturevalue("threaded")
    arrays = draw(row, dtype=dtype)
    case = Case(row, arrays, named=named)
    fetches = [v for v in (*case.outputs, *case.first[1].values()) if v is not None]
    others = [draw(row, dtype=dtype, kinks=True)]
    if named:  # past one vector, and no multiple of it
        last = max((i.axes.split() or [""])[-1] for i in row.inputs.values()) if row.inputs else ""
        others += [draw(row, SIZES | {last: 19}, dtype), draw(row, dict.fromkeys(SIZES, 1), dtype)]
    for inputs in (arrays, *others):
        try:
            feed = case.with_upstream(inputs)
            expected = NUMPY.run(case.program, feed, fetches)
        except fl.Error:
            assert inputs is not arrays
            continue
        case.program.runs = 0
        try:
            assert_same(case.program, feed, fetches)
        except LeaveToNumpy:  # something on the way is empty
            assert inputs is not arrays or any(0 in v.shape for v in expected), "not compiled"


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed, request):
    if seed % 3 == 0:
        request.getfixturevalue("threaded")
    case = random_program(seed, dtype=("float32", "float64")[seed % 2])
    assert_same(case.program, case.feed, [*case.values, *with_gradients(case.loss)])


@pytest.mark.parametrize("name", MODELS)
def test_book_models_at_several_batch_sizes(name, threaded):
    book = MODELS[name]("small")
    fetches = with_gradients(book.loss)
    for batch in (16, 37, 2):
        assert_same(book.program, book.examples(batch), fetches)


@pytest.mark.parametrize("processor", LESSER)
@pytest.mark.parametrize("name", ["digits_cnn", "encoder_decoder"])
def test_narrower_vectors(name, processor, retarget, threaded):
    retarget(*processor)
    book = MODELS[name]("tiny")
    assert_same(book.program, book.examples(11), with_gradients(book.loss))


def test_code_for_arm_assembles():
    import llvmlite.binding as llvm

    from fluidnb.executor.native.compiling import emit_regions
    from fluidnb.executor.native.products import product_module
    from fluidnb.executor.native.target import Target
    from fluidnb.executor.native.threads import driver_module

    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    book = MODELS["sentiment_lstm"]("tiny")
    block = NUMPY.plan(book.program, with_gradients(book.loss)).lower().block
    regions, _ = emit_regions(block, {"time": 4, "batch": 3}, arm)
    modules = regions, product_module(np.dtype("float32"), arm), driver_module()
    code = [arm.machine().emit_assembly(arm.parse(m, llvm.get_global_context())) for m in modules]
    assert "fmla" in code[0] and "fmla" in code[1] and ".4s" in code[1]


@pytest.fixture(scope="module", params=["float32", "float64"])
def products(request):
    with fl.Program() as program:
        a, b = fl.data("a", ("m", "k"), request.param), fl.data("b", ("k", "n"), request.param)
        c, d = fl.data("c", ("k", "m"), request.param), fl.data("d", ("n", "k"), request.param)
        fetches = [a @ b, c.T @ b, a @ d.T, a[::-1] @ b[:, ::2], a[None] @ fl.stack([b, d.T])]
    return program, fetches, request.param


SIDES = st.sampled_from([1, 2, 3, 5, 7, 8, 16, 17, 40, 64, 65, 130, 257, 400])


@settings(max_examples=60)
@given(SIDES, SIDES, SIDES)
def test_products_of_any_size_and_layout(products, m, k, n):
    program, fetches, dtype = products
    shapes = {"a": (m, k), "b": (k, n), "c": (k, m), "d": (n, k)}
    assert_same(program, {name: normal(*s, dtype=dtype) for name, s in shapes.items()}, fetches)


@pytest.mark.parametrize("reverse", [False, True])
def test_dropout_masks_are_the_same(reverse, threaded):
    with fl.Program(seed=2**63 + 5) as program:
        x, w = fl.data("x", ("time", "batch", 21)), fl.parameter("w", (21, 21))

        def step(x_t, h):
            h = fl.dropout(x_t + h @ fl.dropout(w, 0.5), 0.3)
            return h, h

        outputs = [fl.recurrent(step, x, x[0], reverse=reverse)[0], fl.dropout(x, 0.5)]
        inside_cond = lambda x_t, h: (fl.cond(x_t[0, 0] < 9, lambda: fl.dropout(x_t), lambda: h), h)  # noqa: E731
        outputs.append(fl.recurrent(inside_cond, x, x[0])[0])
    feed = {"x": normal(4, 5, 21)}
    for _ in range(2):
        found = native(program, feed, outputs, training=True)
        for ours, wanted in zip(found, NUMPY.run(program, feed, outputs, True), strict=True):
            np.testing.assert_array_equal(ours == 0, wanted == 0)
            assert 0.2 < np.mean(wanted == 0) < 0.6


def test_results_do_not_depend_on_the_number_of_threads(threaded, monkeypatch):
    def results(count):
        monkeypatch.setattr("fluidnb.executor.native.threads.thread_count", lambda: count)
        with fl.Program() as program:
            y, _ = fl.layers.lstm(fl.data("x", ("time", "batch", 9)), 24)
        return COMPILED.run(program, {"x": normal(6, 13, 9)}, with_gradients(fl.mean(y * y)))

    for alone, shared in zip(results(1), results(3), strict=True):
        np.testing.assert_array_equal(alone, shared)


def test_long_float32_sums_stay_accurate():
    with fl.Program() as program:
        x = fl.data("x", ("n", 3))
        sums = [fl.sum(x), fl.sum(x, 0)]
    total, columns = native(program, {"x": np.full((2_000_000, 3), 0.1, "float32")}, sums)
    np.testing.assert_allclose([total / 3, *columns], 200_000, 1e-6)
