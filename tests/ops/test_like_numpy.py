"""Generated indices, shapes and subscripts against NumPy, and NumPy's own spellings."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import fluidnb as fl
from fluidnb.program import dims
from tests.ops.cases import run
from tests.ops.support import evaluate

shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
quick = settings(max_examples=200)


def numbers(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def compare(function, *inputs, named, linear=True):
    """Check the shape rule and the value; if it is linear in each input, the gradients too."""
    wanted, sizes = function(*inputs), {}
    feed = {f"x{i}": x for i, x in enumerate(inputs)}
    with fl.Program() as program:
        variables = []
        for name, x in feed.items():
            sizes |= {f"n{size}": size for size in x.shape}
            shape = [f"n{size}" if named and size != 1 else size for size in x.shape]
            variables.append(fl.data(name, shape, x.dtype))
        y = function(*variables)
        upstream = numbers(wanted.shape, 9)
        total = fl.sum(y * fl.reshape(upstream, y.shape))
    value, *gradients = run(program, feed, [y, *fl.gradients(total, variables * linear)])
    assert value.shape == wanted.shape == dims.evaluate(y.shape, sizes)
    assert_allclose(value, wanted, rtol=1e-10, atol=1e-10)
    for i, gradient in enumerate(gradients):
        probe = numbers(inputs[i].shape, 8)
        moved = function(*inputs[:i], inputs[i] + probe, *inputs[i + 1 :]) - wanted
        assert gradient.shape == probe.shape
        assert_allclose(np.sum(gradient * probe), np.sum(moved * upstream), atol=1e-8)


@st.composite
def keys(draw, shape):
    """Slices, whole numbers, arrays, masks, new axes and an ellipsis, in any mixture."""
    bound, key = st.none() | st.integers(-6, 6), []
    count = draw(st.integers(1, 3))
    for size in shape:
        choices = [st.builds(slice, bound, bound, st.sampled_from([None, 1, 2, 3, -1, -2]))]
        if size:
            index = st.integers(-size, size - 1)
            form = st.sampled_from([(count,), (2, 1), (1,), ()])
            choices += [index, arrays.arrays("int32", form, elements=index)]
        key.append(draw(st.one_of(choices)))
    start, stop = sorted(draw(st.lists(st.integers(0, len(key)), min_size=2, max_size=2)))
    key[start:stop] = [...] if draw(st.booleans()) else [slice(None)] * (stop - start)
    for _ in range(draw(st.integers(0, 2))):
        key.insert(draw(st.integers(0, len(key))), None)
    return tuple(key)


@settings(max_examples=400)
@given(st.data(), shapes, st.booleans())
def test_indexing(data, shape, named):
    key = data.draw(keys(shape))
    compare(lambda x: x[key], numbers(shape), named=named)


@given(st.data(), shapes.filter(len))
def test_boolean_masks(data, shape):
    start = data.draw(st.integers(0, len(shape) - 1))
    mask = data.draw(arrays.arrays(bool, shape[start : data.draw(st.integers(start + 1, 4))]))
    x, before = numbers(shape), (slice(None),) * start
    compare(lambda x: x[(*before, mask)], x, named=False)
    assert_array_equal(evaluate(lambda x, m: x[(*before, m)], x, mask), x[(*before, mask)])


@quick
@given(arrays.mutually_broadcastable_shapes(num_shapes=3, min_side=0), st.booleans())
def test_broadcasting(drawn, named):
    inputs = [numbers(shape, i) for i, shape in enumerate(drawn.input_shapes)]
    compare(lambda a, b, c: a * b - c, *inputs, named=named)


@quick
@given(
    arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0), st.booleans()
)
def test_matmul(drawn, named):
    compare(np.matmul, *map(numbers, drawn.input_shapes), named=named)


@quick
@given(st.data(), st.lists(st.text("abcD", max_size=4), min_size=1, max_size=4), st.booleans())
def test_einsum(data, terms, named):
    sizes = {letter: data.draw(st.integers(0, 3)) for letter in "abcD"}
    batches = [data.draw(st.sampled_from([(), (), (2,), (3, 1)])) for _ in terms]
    inputs = [
        numbers((*batch, *map(sizes.get, term)), i)
        for i, (batch, term) in enumerate(zip(batches, terms, strict=True))
    ]
    subscripts = ",".join("..." * bool(b) + t for b, t in zip(batches, terms, strict=True))
    if data.draw(st.booleans()):
        output = data.draw(st.permutations(sorted({*"".join(terms)})))
        subscripts += "->" + "".join(output[data.draw(st.integers(0, 2)) :]) + "..."
    compare(lambda *xs: np.einsum(subscripts, *xs), *inputs, named=named)


@quick
@given(
    st.data(),
    arrays.array_shapes(min_dims=0, max_dims=4, max_side=4),
    st.sampled_from([np.sum, np.mean, np.max, np.min, np.prod, np.var, np.std]),
    st.booleans(),
    st.booleans(),
)
def test_reductions(data, shape, reduce, keepdims, named):
    one = st.integers(-len(shape), len(shape) - 1) if shape else st.none()
    axis = data.draw(st.none() | one | arrays.valid_tuple_axes(len(shape)))
    linear = reduce in (np.sum, np.mean)
    compare(
        lambda x: reduce(x, axis, keepdims=keepdims), numbers(shape), named=named, linear=linear
    )


@given(
    arrays.array_shapes(max_dims=2, max_side=4),
    st.tuples(st.integers(0, 9), st.integers(0, 9)),
    st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]),
    st.booleans(),
)
def test_padding_in_either_direction(shape, widths, mode, named):
    compare(lambda x: np.pad(x, widths, mode), numbers(shape), named=named)


# Large enough for the kernels' fast paths: long and short rows, and whole pages between them.
LARGE = [(600, 7), (7, 600), (40, 1024), (1024, 40), (20, 16, 64)]
_IDS = np.random.default_rng(0).integers(-7, 7, (40, 30))


@pytest.mark.parametrize("shape", LARGE)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0),
        lambda x: x.sum(-1, keepdims=True),
        lambda x: x.sum((1, 0)),
        lambda x: x.T.sum(0),
        lambda x: x.cumsum(0),
        lambda x: x.cumsum(-1),
        lambda x: x.T.reshape(-1),
        lambda x: (fl if isinstance(x, fl.Variable) else np).ascontiguousarray(x.T),
        lambda x: x[_IDS],
        lambda x: x.T[_IDS],
        lambda x: x[np.random.default_rng(0).integers(-len(x), len(x), len(x))],
        lambda x: x[:, _IDS],
        lambda x: x[_IDS, _IDS[0]],
        lambda x: x[::2, _IDS],
        lambda x: np.where(numbers(x.shape) > 0, x, 2 * x),
    ],
)
def test_large_linear_ops(function, shape):
    compare(function, numbers(shape), named=False)


@pytest.mark.parametrize("shape", LARGE)
@pytest.mark.parametrize("axis", [0, -1])
def test_large_reductions_and_sorts(shape, axis):
    x = 1 + numbers(shape).round(3) / 20  # some rows have ties
    x[(3,) * x.ndim] = np.nan
    for function in (np.max, np.min, np.prod, np.cumprod, np.sort):
        assert_allclose(evaluate(lambda v, f=function: f(v, axis), x), function(x, axis))
    assert_array_equal(evaluate(lambda v: np.argsort(v, axis), x), x.argsort(axis, kind="stable"))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64"])
def test_indices_of_any_integer_dtype(dtype):
    ids = np.arange(100).astype(dtype)
    compare(lambda x: x[ids], numbers((300, 40)), named=False)
    compare(lambda x: x[:, ids, ids], numbers((2, 200, 100)), named=False)
    x = numbers((100, 300))
    losses = evaluate(lambda x, i: fl.nll_loss(x, i, ignore_index=-100), x, ids)
    assert_array_equal(losses, -x.diagonal())


KERNELS = [
    lambda xp, x: xp.sum(x, axis=1, keepdims=True) + xp.mean(x, 0),
    lambda xp, x: x / xp.linalg.norm(x, axis=-1, keepdims=True) + xp.linalg.norm(x, "fro"),
    lambda xp, x: xp.where(x > 0, x, xp.zeros_like(x)) + xp.ones_like(x) + xp.full_like(x, 2),
    lambda xp, x: xp.clip(x, a_min=0, a_max=1) + xp.clip(x, None, 0) + x.clip(min=0),
    lambda xp, x: xp.concatenate([x, x], axis=1) @ xp.concat((x.T, xp.transpose(x)), axis=0),
    lambda xp, x: x + xp.identity(3) + xp.eye(3, k=1) + xp.diag(xp.diag(x)) + xp.trace(x),
    lambda xp, x: xp.absolute(x) + xp.amax(x) + xp.power(x, 2) + xp.true_divide(x, xp.pi),
    lambda xp, x: xp.expand_dims(x, axis=0).squeeze(axis=0).astype(xp.float32) + x.size,
    lambda xp, x: xp.einsum("ij,kj", x, x, optimize=True) + xp.tensordot(x, x, axes=1),
    lambda xp, x: xp.var(x, axis=0, ddof=1) + xp.std(x) + xp.argmax(x, axis=0) + xp.size(x),
    lambda xp, x: xp.tile(x, reps=2)[:, :3] + xp.roll(x, shift=1, axis=0) + xp.sort(x, axis=0),
    lambda xp, x: xp.take(x, [0, 0, 1], axis=1) + xp.repeat(x[:1], repeats=3, axis=0),
]


@pytest.mark.parametrize("kernel", KERNELS)
def test_numpys_spellings_work_on_variables_and_in_kernels(kernel):
    x = numbers((3, 3)).astype("float32")
    wanted = kernel(np, x)
    assert_allclose(evaluate(lambda v: kernel(np, v), x), wanted, rtol=1e-5, atol=1e-6)
    assert_allclose(evaluate(fl.op(kernel), x), wanted, rtol=1e-5, atol=1e-6)


def test_a_named_axis_of_any_length_gives_an_empty_softmax():
    with fl.Program() as program:
        x = fl.data("x", (2, "keys"))
        fetches = [fl.softmax(x), fl.logsumexp(x, 1)]
    weights, totals = run(program, {"x": np.zeros((2, 0))}, fetches)
    assert weights.shape == (2, 0)
    assert_array_equal(totals, [-np.inf] * 2)
