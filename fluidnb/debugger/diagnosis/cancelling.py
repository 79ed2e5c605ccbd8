"""Gradients that cancel in exact arithmetic, so that floats leave only rounding noise."""

import functools
from collections.abc import Iterable

import numpy as np

from fluidnb.debugger.diagnosis.through_depth import Flow
from fluidnb.debugger.noise import noise, norm, typical_size
from fluidnb.debugger.study import Records, Run
from fluidnb.program import Array, DType, RunError, Variable

_SCALE = 2**0.5  # a true gradient scales with the loss, while rounding comes out anew


def noisy_gradients(run: Run, records: Records, flows: Iterable[Flow]) -> set[Variable]:
    """It costs further runs only if some gradient all but disappears within one op."""
    study = run.study
    wanted = [v for v in study.wanted if v in study.gradients]

    def gradient(variable: Variable, of: Records = records) -> Array:
        pieces = [g.ravel() for g in of[study.gradients[variable]].values()]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.zeros(0), *pieces])

    def drops(flow: Flow, v: Variable) -> bool:
        size = flow.sizes.get(v) or (norm(gradient(v)) if v.op is None else 0)
        return 0 < size < min(300 * _epsilon(v.dtype), 1e-2) * flow.sizes[flow.givers[v]]

    # A bias that a normalisation or a softmax cancels is harmless, if anything else can learn.
    suspects = {v for v in wanted if v.ndim > 1} or set(wanted)
    harmless = set(wanted) - suspects
    if not any(drops(flow, v) for flow in flows for v in flow.givers if v not in harmless):
        return set()
    scaled = run.record(records, seed=_SCALE)
    noisy = {
        v
        for v in study.path & study.gradients.keys() - harmless
        if norm(gradient(v, scaled) - _SCALE * gradient(v)) > 0.1 * norm(gradient(v))
    }
    if not suspects & noisy:
        return set()
    # At a minimum the gradient is noise too, but a step away it is not.
    aside = {
        v: (x := run.leaves[v]) + (0.1 * typical_size(x) * noise(x.shape, 1)).astype(x.dtype)
        for v in suspects & noisy
    }
    try:
        moved = run.record(records, aside)
    except RunError:
        return set()
    return noisy - {v for v in aside if not norm(gradient(v, moved)) < 100 * norm(gradient(v))}


@functools.cache
def _epsilon(dtype: DType) -> float:
    return float(np.finfo(dtype).eps)
