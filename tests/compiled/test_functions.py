"""The vector functions, against NumPy in higher precision, over their whole range."""

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.executor.native.functions import BY_ELEMENT, FUNCTIONS
from tests.compiled.support import LESSER, NUMPY, native

EXACT = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SPECIAL = [0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan]


def whole_range(dtype):
    """Random bit patterns reach every exponent; the rest covers where the functions bend."""
    random = np.random.default_rng(0)
    info = np.finfo(dtype)
    anywhere = np.frombuffer(random.bytes(100_000 * info.bits // 8), dtype)
    bending = np.linspace(-1.2, 1.2, 50_001) * np.log(info.max)
    zeros = np.arange(0, 700_000, 7) * (np.pi / 2)  # of the sine and the cosine
    parts = anywhere[np.isfinite(anywhere)], bending, zeros, random.normal(size=50_000), SPECIAL
    return np.concatenate([np.asarray(part, dtype) for part in parts])


@pytest.mark.parametrize("processor", [None, LESSER[1]])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_within_a_few_ulp(dtype, processor, retarget):
    if processor:
        retarget(*processor)
    with fl.Program() as program:
        fetches = [getattr(fl, name)(fl.data("x", ("n",), dtype)) for name in EXACT]
    x = whole_range(dtype)
    for (name, exact), found in zip(EXACT.items(), native(program, {"x": x}, fetches), strict=True):
        with np.errstate(all="ignore"):
            wanted = exact(x.astype(np.longdouble))
            rounded = wanted.astype(dtype)
            ordinary = np.isfinite(rounded)
            np.testing.assert_array_equal(found[~ordinary], rounded[~ordinary], name)
            if name == "sigmoid":  # on both paths it is 0 where e ** -x overflows
                ordinary &= x > -np.log(np.finfo(dtype).max) + 1e-3
            ulps = np.abs(found - wanted) / np.spacing(np.abs(rounded))
        assert ulps[ordinary].max() < 4, name


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32", "bool"])
def test_special_values_come_out_as_in_numpy(dtype):
    values = (
        SPECIAL if "float" in dtype else [0, 1] if dtype == "bool" else [0, 1, -1, 7, -7, 2**31 - 1]
    )
    a, b = (grid.ravel().astype(dtype) for grid in np.meshgrid(values, values))
    fetches = {}
    with fl.Program() as program:
        x, y = fl.data("a", ("n",), dtype), fl.data("b", ("n",), dtype)
        for name in FUNCTIONS.keys() - {"right_shift", "keep"}:
            definition = fl.registry.builtin_ops[name]
            operands = {"where": (x > y, x, y), "clip": (x, y, y[::-1])}.get(name, (x, y))
            try:
                if name not in BY_ELEMENT or "float" in dtype:
                    fetches[name] = definition(*operands[: len(definition.input_names)])
            except fl.ShapeError:
                continue
        table = fl.stack([x, y])
        fetches |= {name: getattr(fl, name)(table, 0) for name in ("max", "min", "argmax", "sum")}
        fetches |= {"all": fl.max(x), "first": fl.argmin(x), "truth": x.astype(bool)}
    feed, variables = {"a": a, "b": b}, list(fetches.values())
    found = zip(
        fetches, native(program, feed, variables), NUMPY.run(program, feed, variables), strict=True
    )
    assert len(fetches) > 25
    for name, ours, wanted in found:
        np.testing.assert_allclose(ours, wanted, 1e-6, err_msg=name, strict=True)
