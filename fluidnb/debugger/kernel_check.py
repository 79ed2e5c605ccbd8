"""What a user's kernel must be for differences to mean anything: repeatable and precise."""

import math
from typing import Any

import numpy as np

from fluidnb.debugger.noise import noise, norm
from fluidnb.debugger.op_check import OpCheck, joined
from fluidnb.debugger.slopes import EPSILON, ROUNDINGS
from fluidnb.debugger.structure import leaves_of
from fluidnb.program import DType, Operator


def kernel_repeats(check: OpCheck) -> bool:
    return np.array_equal(joined(check.probe.forward()), check.y, equal_nan=True)


def rule_repeats(check: OpCheck) -> bool:
    again = check.backward(check.upstream)
    return all(np.array_equal(again[i], g, equal_nan=True) for i, g in check.results.items())


def rule_is_linear(check: OpCheck, size: float) -> bool:
    """Whether a rule scales with an upstream gradient of this size, as one that clips does not."""
    size = 2.0 ** math.ceil(math.log2(size))  # so that even the rounding scales
    scaled = check.backward(size * check.upstream)
    return all(
        not norm(np.nan_to_num(scaled[i] / size - g, posinf=0, neginf=0)) > 1e-5 * norm(g)
        for i, g in check.results.items()
    )


def kernel_precision(check: OpCheck, index: int) -> DType:
    """The narrowest float type that shows in a kernel's results, though it was given float64."""
    x = check.probe.inputs[index]
    direction = np.where(np.isfinite(x), x + (x == 0), 0) * noise(x.shape, 6)

    def slopes(step: float) -> Any:
        after = check.forward(index, x + step * direction)
        return (after - check.forward(index, x - step * direction)) / step

    coarse = slopes(1e-2)
    # Only outputs whose change float64 would show clearly can tell, and a step function's cannot.
    telling = np.isfinite(coarse) & (np.abs(coarse) > 1e-3 * np.abs(check.y))

    def blurred(step: float, by: float) -> bool:
        agrees = np.abs(slopes(step) - coarse) < by * np.abs(coarse)
        return bool(2 * np.count_nonzero(agrees & telling) < np.count_nonzero(telling))

    # Where the op is smooth, a tiny step must agree with a middling one better than a coarse does.
    middling, fine = slopes(1e-3), slopes(1e-9)
    drift = np.abs(coarse - middling)
    smooth = telling & (drift < 1e-2 * np.abs(middling))
    off = np.abs(fine - middling) > 0.1 * drift + 1e-4 * np.abs(
        middling
    ) + 1e10 * ROUNDINGS * EPSILON * np.abs(check.y)
    if (
        4 * np.count_nonzero(smooth & off)
        > np.count_nonzero(smooth)
        >= np.count_nonzero(telling) / 2
    ):
        return np.dtype("float32")
    is_half = blurred(1e-9, 0.5) and blurred(1e-4, 0.5) and not blurred(2e-2, 0.2)
    return np.dtype("float16" if is_half else "float64")


def rule_precision(grad_op: Operator | None) -> DType | None:
    """A float type that a rule converts to, if that is narrower than what it was given."""
    if grad_op is None or grad_op.body is None or grad_op.body.source is None:
        return None
    assert grad_op.forward is not None
    given = [
        v.dtype.itemsize for v in (*grad_op.forward.inputs, *grad_op.forward.outputs) if v.is_float
    ]
    casts = [leaf for leaf in leaves_of(grad_op) if leaf.type == "cast" and leaf.inputs[0].is_float]
    narrow = [v.dtype for leaf in casts for v in leaf.outputs if v.is_float and not v.weak]
    return next((dtype for dtype in narrow if dtype.itemsize < min(given)), None)


def acts_elementwise(check: OpCheck, index: int) -> bool:
    """Whether moving some elements of an input leaves the outputs of the others as they were."""
    x = check.probe.inputs[index]
    moved = x + 1e-3 * (np.abs(x) + (np.abs(x) < 1e-3)) * noise(x.shape, 7)
    all_moved = check.forward(index, moved)
    places = np.arange(x.size).reshape(x.shape)
    # Any two places differ in some bit, so each pair is split by one of these masks.
    for bit in range(max(x.size - 1, 1).bit_length()):
        mask = (places >> bit) % 2 == 1
        expected = np.where(check.spread(index, mask), all_moved, check.y)
        if not np.array_equal(check.forward(index, np.where(mask, moved, x)), expected, True):
            return False
    return bool((all_moved != check.y).any())  # or else nothing has shown
