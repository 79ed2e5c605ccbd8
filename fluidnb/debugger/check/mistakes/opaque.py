"""The slips that show from outside a rule, even one that cannot be traced."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fluidnb.debugger.check.evidence import Evidence
from fluidnb.debugger.check.mistakes.sample import FEWEST
from fluidnb.debugger.noise import typical_size
from fluidnb.debugger.report import Mistake
from fluidnb.program import RunError


def passed_through(evidence: Evidence) -> Mistake | None:
    check = evidence.check
    if not np.array_equal(evidence.gradient(check.results).ravel(), check.upstream):
        return None
    text = "is `dy` unchanged: it leaves out the derivative, as a straight-through estimator does"
    return Mistake("missing_chain", text)


def confused(evidence: Evidence, labels: list[str]) -> Mistake | None:
    analytic, numeric = evidence.analytic[evidence.judged], evidence.numeric[evidence.judged]
    is_slight = evidence.is_close(numeric + (analytic - numeric) / 10, numeric)  # then much fits
    if is_slight or evidence.wrong.sum() < FEWEST:
        return None
    if evidence.by_output:
        return _elementwise(evidence, labels[evidence.index])
    return _forwards(evidence)


def _forwards(evidence: Evidence) -> Mistake | None:
    """As when the gradient of a shift, a running sum or a filter is that same op."""
    check, index = evidence.check, evidence.index
    x = check.probe.inputs[index]
    if check.shapes != [x.shape]:
        return None
    size = 1e-6 * typical_size(x)
    sides = check.sides(index, size * check.upstream.reshape(x.shape))
    if not evidence.is_close(check.gradient(index).ravel(), (sides.left + sides.right) / 2 / size):
        return None
    text = "sends `dy` through the op forwards. It must go the other way: J.T @ dy, not J @ dy"
    return Mistake("transposed", text)


def _elementwise(evidence: Evidence, label: str) -> Mistake | None:
    check, index, known = evidence.check, evidence.index, evidence.judged
    inputs = list(check.probe.inputs)
    if inputs[index].shape != check.shapes[0]:
        return None
    inputs[index] = check.y.reshape(check.shapes[0])
    with suppress(RunError):
        at_output = check.on(replace(check.probe, inputs=inputs))
        if evidence.is_explained_by(evidence.gradient(at_output.results)):
            return Mistake("wrong_operand", f"has the input `{label}` where it needs the output")
        sides = at_output.sides(index, 1e-6 * inputs[index])
        slopes = (sides.left + sides.right) / (2 * sides.step.ravel())
        known = known & (sides.step.ravel() != 0)
        if known.any() and evidence.is_close(
            evidence.analytic[known], (slopes * check.upstream)[known]
        ):
            return Mistake("wrong_operand", f"has the output where it needs the input `{label}`")
    return None
