"""Named sizes and their algebra, against plain integers and NumPy."""

import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fluidnb as fl
from fluidnb.program import Dim
from fluidnb.program.dims import evaluate, smaller
from fluidnb.storage import load, save
from tests.core.support import assert_gradients, normal, refused, run

A, B = Dim("a"), Dim("b")
BINARY = [operator.add, operator.sub, operator.mul, min]
formulas = st.recursive(
    st.sampled_from("ab") | st.integers(-4, 9),
    lambda inner: (
        st.tuples(st.sampled_from(BINARY), inner, inner)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]),
            inner,
            st.sampled_from(
                [1, 2, 3, -2, "a", "b", (operator.add, "a", 1), (operator.mul, 2, "b")]
            ),
        )
    ),
    max_leaves=8,
)


def compute(formula, names, minimum):
    if not isinstance(formula, tuple):
        return names.get(formula, formula)
    function, *operands = formula
    return (minimum if function is min else function)(
        *(compute(f, names, minimum) for f in operands)
    )


@settings(max_examples=400)
@given(formulas, st.integers(1, 12), st.integers(1, 12))
def test_a_formula_means_what_it_does_on_integers(formula, a, b):
    size = compute(formula, {"a": A, "b": B}, smaller)
    numbers = {"a": a, "b": b}
    assert evaluate(size, numbers) == compute(formula, numbers, min)
    assert eval(str(size), numbers) == compute(formula, numbers, min)


@given(formulas)
def test_a_formula_survives_a_file(tmp_path, formula):
    size = compute(formula, {"a": A, "b": B}, smaller)
    with fl.Program() as program:
        fl.zeros(size * size).named("z")
    save(program, tmp_path / "p")
    assert load(tmp_path / "p").var("z").shape == (size * size,)


def test_equal_polynomials_are_one_size():
    assert (A + 1) * (B - 1) == B * A - A + B - 1
    assert (A * 6 * B) // (2 * B) == np.int64(3) * A == A + A + A
    assert (A - A, (2 * A) % 2, np.minimum(A, A + 1)) == (0, 0, "a")
    assert pickle.loads(pickle.dumps(smaller(A, B) * A + 1)) - 1 == A * smaller(B, A)


bounds = st.none() | st.integers(-5, 5)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 2, 3, -1, -2]))


@settings(max_examples=200)
@given(st.lists(slices, min_size=1, max_size=3))
def test_slices_of_a_named_axis_have_numpys_length(chain):
    with fl.Program():
        y = fl.data("x", ("n",))
    for item in chain:
        y = y[item]
    for n in range(14):
        expected = range(n)
        for item in chain:
            expected = expected[item]
        assert evaluate(y.shape, {"n": n}) == (len(expected),)


def test_a_formula_that_grows_without_bound_is_refused():
    with refused("20,000 characters"):
        math.prod(Dim(f"n{i}") + 1 for i in range(40))


def test_derived_sizes_work_as_shapes_and_as_scalars(program):
    x = fl.data("x", ("time", "batch", 4))
    time, batch, _ = x.shape
    flat = x.reshape(-1, 4)
    both = fl.concatenate([x, x]).reshape(2, time, batch, 4)
    assert (flat.shape, flat.reshape(time, -1).shape) == ((batch * time, 4), (time, 4 * batch))
    scalars = [flat.sum() / flat.size, np.sqrt(batch), 2**time, fl.cast(7 % batch, "int32")]
    found = run([both, *scalars], {"x": np.ones((3, 4, 4))})
    assert found[0].shape == (2, 3, 4, 4) and found[1:] == [1, 2, 8, 3]


def test_a_size_that_only_the_run_knows(program):
    x = fl.data("x", ("n",))
    chosen = x[x > 0]
    loss = (chosen * chosen).sum() / chosen.shape[0]
    fetches = [loss, fl.zeros(chosen.shape), *fl.gradients(loss, [x])]
    found = run(fetches, {"x": [1, -1, 3]})
    assert [a.tolist() for a in found] == [5, [0, 0], [1, 0, 3]]
    assert run(fetches[1], {"x": [1, -1]}).shape == (1,)


def test_one_name_is_one_size(program):
    x, y = fl.data("x", ("batch", 2)), fl.data("y", ("batch",))
    with refused("`batch` is 3", "`x`", "and 1", "`y`"):
        run(x.sum(1) + y, {"x": normal(3, 2), "y": [1]})


@pytest.mark.parametrize("other", ["rows", 3])
def test_a_name_broadcasts_only_against_itself_and_one(program, other):
    x, y = fl.data("x", ("batch",)), fl.data("y", (other,))
    assert (x + np.ones(1)).shape == (x + x).shape == ("batch",)
    with refused("batch", str(other), "only itself or 1"):
        x + y


def test_a_slice_that_is_too_short_for_its_use_is_an_error_at_run_time(program):
    y = fl.data("x", ("n",))[:2] * np.array([1, 10])
    assert run(y, {"x": [1, 2, 3]}).tolist() == [1, 20]
    with refused("(1,)", "(2,)"):
        run(y, {"x": [1]})


def test_sizes_that_cannot_be_found(program):
    x = fl.data("x", ("batch", "width"))
    feed = {"x": np.ones((2, 0))}
    with refused("`bacth`", "spelling"):
        run(fl.zeros("bacth"), feed)
    with refused("which is 0"):
        run(fl.zeros(x.shape[0] // x.shape[1]), feed)
    with refused("divided by 0"):
        x.shape[0] // 0


@pytest.mark.parametrize(
    "step", [lambda x: x[:5], lambda x: x[1:] - x[:-1], lambda x: np.concatenate([x, x[-1:]])]
)
@pytest.mark.parametrize("count", [0, 1, 300])
def test_a_chain_of_slices_keeps_a_short_formula(program, step, count):
    x, array = fl.data("x", ("time",)), np.arange(count)
    feed = {"x": array}
    for _ in range(100):
        x, array = step(x), step(array)
    assert len(x.shape[0]) < 30
    assert run(fl.zeros(x.shape), feed).shape == array.shape


def test_a_formula_that_nests_too_deep_is_refused(program):
    x = fl.data("x", ("time",))
    with refused("32 quotients"):
        for _ in range(2000):
            x = x[::2]


TABLE = normal(9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, table: x * table[: x.shape[0]],
        lambda x, table: x[:-1] * table[: x.shape[0] - 1],
        lambda x, table: x[::2] * x[1::2] * table[0],
        lambda x, table: np.stack([x, table[0] * np.repeat(x[1::2], 2)]),
    ],
)
def test_formulas_that_agree_on_some_sizes_are_checked_by_each_run(program, function):
    y = function(fl.data("x", ("time",), "float64"), fl.parameter("table", value=TABLE))
    for count in (4, 8):
        np.testing.assert_allclose(run(y, {"x": normal(count)}), function(normal(count), TABLE))
    assert_gradients(fl.sum(y**3), {"x": normal(6)}, order=2)
    with refused("its use needs"):
        run(y, {"x": normal(11)})


def test_formulas_that_never_agree_are_refused_at_once(program):
    x = fl.data("x", ("time",))
    half = x[::2]
    with refused("do not broadcast", leaving=program):
        x + half
