"""An op's arguments at one execution, few enough for hundreds of trial runs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fluidnb.debugger.check.evidence import Evidence
from fluidnb.debugger.noise import norm
from fluidnb.program import Array, Attrs, Operator, Type
from fluidnb.program.dims import evaluate

MAX_ELEMENTS = 100_000  # of the arguments of an op that mixes its elements
_CHOSEN = 48  # of the wrong elements of an elementwise op, and of its right ones
_FEWEST = 3  # on fewer distinct values, some change would fit by chance


@dataclass
class Sample:
    op: Operator
    attrs: Attrs  # with numbers for named sizes
    upstream: list[Array]
    outputs: list[Array]
    inputs: list[Array]
    index: int  # of the input whose gradient is wrong
    analytic: Array  # the rule's gradient for it
    places: Array  # where in that the numeric one is known
    numeric: Array

    def __post_init__(self) -> None:
        gaps = self.analytic.ravel()[self.places] - self.numeric
        sizes = np.abs(self.numeric) + np.abs(gaps)
        sizes += np.median(sizes[sizes > 0])
        self._units = sizes * norm(gaps / sizes)  # so that one huge element cannot drown the rest

    def error(self, gradient: Array) -> Array:
        """How far a rule's result is from the numeric gradient, as a share of the present gap."""
        shape = self.analytic.shape
        if gradient.shape != shape:  # the backward pass sums over broadcast axes
            padded = (1,) * (gradient.ndim - len(shape)) + shape
            axes = tuple(i for i, size in enumerate(padded) if size != gradient.shape[i])
            gradient = gradient.sum(axes).reshape(shape)
        return np.asarray((gradient.ravel()[self.places] - self.numeric) / self._units)


def types_of(arrays: list[Array]) -> list[Type]:
    return [Type(array.shape, array.dtype) for array in arrays]


def sample_of(evidence: Evidence) -> Sample | None:
    check, probe, index = evidence.check, evidence.check.probe, evidence.index
    gaps = np.abs(evidence.analytic - evidence.numeric)[evidence.wrong]
    if probe.op.forward or not all(probe.arrived) or np.unique(gaps[:_CHOSEN]).size < _FEWEST:
        return None
    attrs = {name: evaluate(value, probe.sizes) for name, value in probe.op.attrs.items()}
    if evidence.by_output:
        kinds = map(np.flatnonzero, (evidence.wrong, evidence.right))
        chosen = np.concatenate([places[:: places.size // _CHOSEN + 1] for places in kinds])
        inputs = [evidence.values(i)[chosen] for i in range(len(probe.inputs))]
        arguments = [check.upstream[chosen]], [check.y[chosen]], inputs
        gradients = evidence.analytic[chosen], np.arange(chosen.size), evidence.numeric[chosen]
        return Sample(probe.op, attrs, *arguments, index, *gradients)
    if len(probe.steps) > 1 or 2 * check.y.size + sum(x.size for x in probe.inputs) > MAX_ELEMENTS:
        return None
    inputs = [
        x[0, ...] if looped else x for x, looped in zip(probe.inputs, probe.looped, strict=True)
    ]
    shapes = [shape[any(probe.looped) :] for shape in check.shapes]
    ends = np.cumsum([*map(math.prod, shapes)])[:-1]
    upstream, outputs = (
        [piece.reshape(shape) for piece, shape in zip(np.split(flat, ends), shapes, strict=True)]
        for flat in (check.upstream, check.y)
    )
    analytic, known = check.gradient(index).reshape(inputs[index].shape), evidence.judged
    gradients = analytic, evidence.places[known], evidence.numeric[known]
    return Sample(probe.op, attrs, upstream, outputs, inputs, index, *gradients)
