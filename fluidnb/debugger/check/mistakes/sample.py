"""An op's arguments at one execution, few enough for hundreds of trial runs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fluidnb.debugger.check.evidence import Evidence, gather_evidence
from fluidnb.debugger.check.probes import summed_to
from fluidnb.debugger.foreign import traceable
from fluidnb.debugger.noise import noise, norm
from fluidnb.program import Array, Attrs, RunError, Type
from fluidnb.program.dims import evaluate
from fluidnb.registry import OpDef

MAX_ELEMENTS = 100_000  # of the arguments of an op that mixes its elements
_CHOSEN = 48  # of the wrong elements of an elementwise op, and of its right ones
FEWEST = 3  # on fewer distinct values, some change would fit by chance


@dataclass
class Sample:
    definition: OpDef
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
        if gradient.shape != self.analytic.shape:
            gradient = summed_to(self.analytic.shape, gradient)
        return np.asarray((gradient.ravel()[self.places] - self.numeric) / self._units)


def types_of(arrays: list[Array]) -> list[Type]:
    return [Type(array.shape, array.dtype) for array in arrays]


def sample_of(evidence: Evidence) -> Sample | None:
    probe, index = evidence.check.probe, evidence.index
    size = 2 * evidence.check.y.size + sum(x.size for x in probe.inputs)
    is_small = evidence.by_output or (len(probe.steps) == 1 and size <= MAX_ELEMENTS)
    if probe.op.forward or not all(probe.arrived) or not is_small:
        return None
    if (definition := traceable(probe.op)) is None:
        return None
    evidence = _on_varied_values(evidence)
    check, probe = evidence.check, evidence.check.probe
    gaps = np.abs(evidence.analytic - evidence.numeric)[evidence.wrong]
    if np.unique(gaps[:_CHOSEN]).size < FEWEST:
        return None
    attrs = {name: evaluate(value, probe.sizes) for name, value in probe.op.attrs.items()}
    if evidence.by_output:
        kinds = map(np.flatnonzero, (evidence.wrong, evidence.right))
        chosen = np.concatenate([places[:: places.size // _CHOSEN + 1] for places in kinds])
        inputs = [evidence.values(i)[chosen] for i in range(len(probe.inputs))]
        arguments = [check.upstream[chosen]], [check.y[chosen]], inputs
        gradients = evidence.analytic[chosen], np.arange(chosen.size), evidence.numeric[chosen]
        return Sample(definition, attrs, *arguments, index, *gradients)
    inputs = [
        x[0, ...] if looped else x for x, looped in zip(probe.inputs, probe.looped, strict=True)
    ]
    upstream, outputs = (
        [y[0, ...] if any(probe.looped) else y for y in check.split(flat)]
        for flat in (check.upstream, check.y)
    )
    analytic, known = check.gradient(index).reshape(inputs[index].shape), evidence.judged
    gradients = analytic, evidence.places[known], evidence.numeric[known]
    return Sample(definition, attrs, upstream, outputs, inputs, index, *gradients)


def _on_varied_values(evidence: Evidence) -> Evidence:
    """On a first state of zeros, or a scale of ones, many wrong edits would fit too."""
    probe, index = evidence.check.probe, evidence.index
    inputs = list(probe.inputs)
    flat = [i for i in probe.varied if inputs[i].size and not np.ptp(inputs[i])]
    for i in flat:
        wobble = 0.3 * noise(inputs[i].shape, 60 + i)
        inputs[i] = np.asarray(inputs[i] * (1 + wobble) if inputs[i].any() else wobble)
    with suppress(RunError):
        if flat:
            check = evidence.check.on(replace(probe, inputs=inputs))
            judge = check.judge_outputs(index) if evidence.by_output else None
            return gather_evidence(check, index, judge)
    return evidence
