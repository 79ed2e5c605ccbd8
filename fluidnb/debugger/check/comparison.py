"""Numeric against analytic gradients as arrays, for looking at. They are computed on demand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fluidnb.debugger.check.evidence import gather_evidence
from fluidnb.debugger.check.op_check import OpCheck
from fluidnb.debugger.check.slopes import Verdict
from fluidnb.debugger.check.whole_check import WholeCheck
from fluidnb.debugger.noise import noise, typical_size
from fluidnb.program import Array, Variable

SAMPLE = 256  # the elements probed, unless all are asked for


@dataclass(eq=False)
class Comparison:
    """Both gradients for one variable. `numeric` is NaN at the elements that were not probed."""

    name: str
    analytic: Array
    numeric: Array
    verdicts: Array  # a `Verdict` for each element
    _slope: Callable[[Array], float] = field(repr=False)  # the central difference for a step
    _gradient: Array = field(repr=False)
    _unit: float = field(repr=False)

    @property
    def wrong(self) -> Array:
        return np.equal(self.verdicts, Verdict.WRONG)

    @property
    def error(self) -> float:
        """The largest gap between the two, away from kinks, relative to the largest element."""
        judged = np.isfinite(self.numeric) & (self.verdicts != Verdict.KINK)
        analytic, numeric = self.analytic[judged], self.numeric[judged]
        largest = np.maximum(np.abs(analytic), np.abs(numeric)).max(initial=0)
        return float(np.abs(analytic - numeric).max() / largest) if largest else 0.0

    def error_by_step(self) -> tuple[Array, Array]:
        """Relative step sizes, and a central difference's relative error at each.

        A right gradient shows a V: rounding on the left, truncation on the right. A wrong one
        shows a floor.
        """
        steps = np.logspace(-12, -1, 12)
        finite = np.isfinite(self._gradient)
        direction = noise(self._gradient.shape, 11) * self._unit * finite
        claimed = float(np.vdot(np.where(finite, self._gradient, 0), direction))
        with np.errstate(all="ignore"):
            slopes = np.array([self._slope(step * direction) / step for step in steps])
            scale = np.maximum(np.abs(slopes), abs(claimed))
            return steps, np.where(scale == 0, 0, np.abs(slopes - claimed) / scale)


def _filled(shape: tuple[int, ...], places: Array, values: Array, fill: float) -> Array:
    array = np.full(shape, fill, values.dtype)
    array.flat[places] = values
    return array


def compare_variable(whole: WholeCheck, variable: Variable, every_element: bool) -> Comparison:
    x, analytic = whole.point[variable], whole.gradient(variable)
    places = np.arange(x.size)
    if not every_element and x.size > SAMPLE:  # prefer those with a gradient, as in an embedding
        order = np.random.default_rng(0).permutation(x.size)
        places = np.sort(order[np.argsort(analytic.ravel()[order] == 0, kind="stable")][:SAMPLE])
    judge = whole.one_by_one(variable, places)

    def slope(step: Array) -> float:
        return (whole.change({variable: x + step}) - whole.change({variable: x - step})) / 2

    numeric = _filled(x.shape, places, judge.numeric, np.nan)
    verdicts = _filled(x.shape, places, judge.verdicts, Verdict.UNRESOLVED)
    return Comparison(variable.name, analytic, numeric, verdicts, slope, analytic, typical_size(x))


def compare_input(check: OpCheck, index: int) -> Comparison:
    x = check.probe.inputs[index]
    judge = check.judge_outputs(index) if check.is_one_by_one(index) else None
    evidence = gather_evidence(check, index, judge, whole=True)

    def slope(step: Array) -> float:
        return float(
            check.upstream @ (check.forward(index, x + step) - check.forward(index, x - step)) / 2
        )

    numeric = _filled(evidence.shape, evidence.places, evidence.numeric, np.nan)
    verdicts = _filled(evidence.shape, evidence.places, evidence.verdicts, Verdict.UNRESOLVED)
    analytic, name = evidence.gradient(check.results), check.probe.op.inputs[index].name
    gradient = check.gradient(index)
    return Comparison(name, analytic, numeric, verdicts, slope, gradient, typical_size(x))
