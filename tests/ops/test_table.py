"""Every check, on every row of the table."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fluidnb as fl
from fluidnb.program.dims import evaluate, names_in
from tests.ops.cases import KINKS, SIZES, Case, draw, in_numpy, in_torch, letters
from tests.ops.table import ROWS


def rows(condition=lambda row: True):
    chosen = {place: str(row) for place, row in enumerate(ROWS) if condition(row)}
    return pytest.mark.parametrize("place", chosen, ids=chosen.values())


@functools.cache
def named_case(place):
    return Case(ROWS[place], draw(ROWS[place]))


def assert_like_numpy(case, arrays, sizes, tolerance=1e-11):
    values = case.run(arrays, case.outputs)
    expected = in_numpy(case.row, arrays, values[0])
    for variable, value, wanted in zip(case.outputs, values, expected, strict=True):
        assert value.shape == np.shape(wanted)
        assert value.dtype == variable.dtype
        assert value.dtype.kind == np.asarray(wanted).dtype.kind
        if not any(size.is_unknown for size in names_in(variable.shape)):
            assert evaluate(variable.shape, sizes) == value.shape
        assert_allclose(value, wanted, rtol=tolerance, atol=tolerance)


def test_every_built_in_op_has_a_row():
    added = {op.type for i in range(len(ROWS)) for op in named_case(i).program.blocks[0].walk()}
    assert not fl.registry.builtin_ops.keys() - added


@rows()
def test_shapes_and_values(place):
    row = ROWS[place]
    assert_like_numpy(named_case(place), draw(row), SIZES)
    assert_like_numpy(Case(row, draw(row), named=False), draw(row), {})


@rows(lambda row: row.true_gradient)
def test_gradients_to_second_order_match_finite_differences(place):
    case, step = named_case(place), 1e-6
    feed = case.with_upstream(draw(case.row))
    for total, gradients in (case.first, case.second):
        for name, analytic in zip(gradients, case.run(feed, gradients.values()), strict=True):
            x = feed[name]
            # Every element of a small input, and random directions through a large one.
            probes = (
                np.eye(x.size)
                if x.size <= 24
                else np.random.default_rng(0).normal(size=(8, x.size))
            )
            for probe in probes.reshape(len(probes), *x.shape):
                up, down = (
                    case.run(feed | {name: x + h * probe}, [total])[0] for h in (step, -step)
                )
                noise = 1e-8 * (1 + abs(up))
                assert np.sum(analytic * probe) == pytest.approx(
                    (up - down) / (2 * step), 1e-6, noise
                )


@rows()
def test_float32_stays_float32_and_agrees_with_float64(place):
    row, wide = ROWS[place], named_case(place)
    arrays = draw(row, dtype="float32")
    narrow = Case(row, arrays, named=False)
    if narrow.floats and "float64" not in row.ours:
        assert all(v.dtype == "float32" for v in narrow.everything if v is not None and v.is_float)
    feed = narrow.with_upstream(arrays)
    pairs = zip(narrow.run(feed, narrow.everything), wide.run(feed, wide.everything), strict=True)
    for variable, (value, wanted) in zip(narrow.everything, pairs, strict=True):
        assert variable is None or value.dtype == variable.dtype
        assert_allclose(value, wanted, rtol=1e-4, atol=2e-5 * (1 + np.abs(wanted * 1.0).max()))


@rows(lambda row: sum(i.kind in KINKS for i in row.inputs.values()) > 1 and row.torch)
def test_mixed_floats_promote_and_each_gradient_keeps_its_dtype(place):
    row, wide = ROWS[place], named_case(place)
    for name in wide.floats:
        arrays = draw(row) | {name: draw(row, dtype="float32")[name]}
        mixed = Case(row, arrays)
        feed = mixed.with_upstream(arrays)
        assert all(v.dtype == "float64" for v in mixed.outputs if v.is_float)
        ours, wanted = (case.run(feed, [*case.first[1].values()]) for case in (mixed, wide))
        for x, value, expected in zip(mixed.floats.values(), ours, wanted, strict=True):
            assert type(value) is int or value.dtype == x.dtype
            assert_allclose(value, expected, rtol=1e-4, atol=1e-4)


@rows(letters)
def test_empty_and_size_one_axes(place):
    """Whatever NumPy computes we compute, with gradients; otherwise we may raise an fl.Error."""
    row = ROWS[place]
    changes = [dict.fromkeys(SIZES, 1)] + [{c: n} for c in letters(row) for n in (0, 1)]
    for sizes in (SIZES | change for change in changes):
        arrays = draw(row, sizes)
        for named in (True, False):
            try:
                case = named_case(place) if named else Case(row, arrays, named=False)
                assert_like_numpy(case, arrays, sizes)
            except fl.Error:
                with pytest.raises((ValueError, IndexError, DeprecationWarning)):
                    in_numpy(row, arrays)
                break
            if named:
                feed = case.with_upstream(arrays)
                wanted = [*case.first[1].items(), *case.second[1].items()]
                values = case.run(feed, [gradient for _, gradient in wanted])
                for (name, gradient), value in zip(wanted, values, strict=True):
                    assert gradient is None or value.shape == feed[name].shape
                first = values[: len(case.floats)]
            elif sizes == changes[0]:
                # A literal 1 broadcasts where a name does not, so the rules take other paths.
                for value, wanted in zip(
                    case.run(case.with_upstream(arrays), case.first[1].values()), first, strict=True
                ):
                    assert_allclose(value, wanted, rtol=1e-9, atol=1e-9)


@rows()
def test_save_and_load(place, tmp_path):
    case = named_case(place)
    feed = case.with_upstream(draw(case.row))
    fl.save(case.program, tmp_path / "program")
    loaded = fl.load(tmp_path / "program")
    pairs = zip(
        case.run(feed, case.everything, loaded), case.run(feed, case.everything), strict=True
    )
    for value, wanted in pairs:
        assert_array_equal(value, wanted, strict=True)


def in_torch_to_second_order(torch, case, feed):
    tensors = {n: torch.tensor(a, requires_grad=a.dtype.kind == "f") for n, a in feed.items()}

    def differentiated(values, stem, names):
        total = sum(
            (value.flatten() * tensors[f"{stem}{place}"]).sum()
            for place, value in enumerate(values)
            if f"{stem}{place}" in tensors
        )
        leaves = [tensors[name] for name in names]
        if not leaves or not getattr(total, "requires_grad", False):
            return [torch.zeros_like(leaf) for leaf in leaves]
        return torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)

    outputs = in_torch(case.row, torch, tensors)
    first = differentiated(outputs, "dy", case.first[1])
    yield from (*outputs, *first)
    yield from differentiated(first, "ddx", case.second[1])


@rows(lambda row: row.torch)
def test_values_and_gradients_match_pytorch(place, torch):
    case = named_case(place)
    feed = case.with_upstream(draw(case.row))
    theirs = in_torch_to_second_order(torch, case, feed)
    for value, wanted in zip(case.run(feed, case.everything), theirs, strict=True):
        assert_allclose(value, wanted.numpy(force=True), rtol=1e-9, atol=1e-9)


@rows(lambda row: row.torch)
def test_ties_and_kinks_follow_pytorch(place, torch):
    case = named_case(place)
    for seed in range(4):
        feed = case.with_upstream(draw(case.row, kinks=True, seed=seed))
        ours = case.run(feed, [*case.outputs, *case.first[1].values()])
        for value, wanted in zip(ours, in_torch_to_second_order(torch, case, feed), strict=False):
            wanted = wanted.numpy(force=True)
            defined = ~np.isnan(wanted)
            assert_allclose(np.where(defined, value, wanted), wanted, rtol=1e-9, atol=1e-9)
