"""Checking the loss as a whole, which catches what is wrong between ops that are right alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fluidnb.debugger.check.slopes import EPSILON, ROUNDINGS, Judge, judge_one_by_one
from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.noise import noise, norm, typical_size
from fluidnb.debugger.study import Records, Run, Steps, Study
from fluidnb.executor.lowering import Tap
from fluidnb.program import Array, Operator, RunError, Variable
from fluidnb.registry.rules import rule_in_force

Point = Mapping[Variable, Array]

_ARITHMETIC = ("add", "subtract", "multiply", "divide")


class Projection(NamedTuple):
    """The loss's slope along one direction."""

    verdict: Literal["agrees", "differs", "kinked", "unresolved"]
    analytic: float = 0
    numeric: float = 0


def stopped_values(study: Study) -> list[Variable]:
    """The floats that backward takes for constants, though they depend on what is varied."""
    varying, stopped = set(study.wanted), []
    for op in study.ops:
        if not varying.isdisjoint(op.inputs):
            inner = [v for block in op.blocks for v in block.inputs]
            blocked = meaning(op) == "stop_gradient" and rule_in_force(op.definition) is None
            stopped += [
                v for v in (*inner, *op.outputs) if v.is_float and (blocked or study.stops.hold(v))
            ]
            varying.update(inner, op.outputs)
    return stopped


def unscaled_loss(study: Study) -> Variable:
    """The loss before any trailing scale or offset, which would only blur its differences."""
    root = study.loss
    while (op := root.op) and op.definition.builtin and op.type in _ARITHMETIC:
        varying = [v for v in op.inputs if v in study.gradients]
        if len(varying) != 1 or (op.type == "divide" and varying[0] is not op.inputs[0]):
            break
        root = varying[0]
    return root


class WholeCheck:
    """The loss as a function of the wanted variables, with stopped values and masks held fixed."""

    def __init__(self, run: Run, records: Records, point: Point | None = None) -> None:
        self.run, self.records, study = run, records, run.study
        self.variables = run.available(v for v in study.wanted if v in study.gradients)
        self.point = point or {v: run.leaves[v] for v in self.variables}
        self.root = study.memo("root", lambda: unscaled_loss(study))
        self.held = study.memo("stopped", lambda: stopped_values(study))
        self._taps = {v: _holding(records[v]) for v in self.held}
        self.value = float(records[self.root][()].item())
        scale = self.gradient(self.root) if self.root in study.gradients else 1
        self.scale = float(np.asarray(scale).item())

    @staticmethod
    def needs(study: Study) -> list[Variable]:
        root = study.memo("root", lambda: unscaled_loss(study))
        gradients = [study.gradients[v] for v in (root, *study.wanted) if v in study.gradients]
        return [root, *study.memo("stopped", lambda: stopped_values(study)), *gradients]

    def gradient(self, variable: Variable) -> Array:
        return np.asarray(self.records[self.run.study.gradients[variable]][()])

    def change(self, changes: Point, taps: Mapping[Variable, Tap] | None = None) -> float:
        """How far the loss moves; NaN if an op refuses the moved values."""
        try:
            (value,) = self.run.compute(
                [self.root], self._taps | dict(taps or {}), {**self.point, **changes}
            )
        except RunError:
            return np.nan
        return float(self.scale * (value.item() - self.value))

    @property
    def size(self) -> float:
        return abs(self.scale * self.value)

    @property
    def _rounded(self) -> float:
        return max(self.size, abs(self.scale))

    def direction(self, variables: Sequence[Variable], seed: int) -> dict[Variable, Array]:
        """A random one, of each variable's own size. Past seed 0, small elements move less."""
        directions = {}
        for i, variable in enumerate(variables):
            x = self.point[variable]
            size: Any = typical_size(x)
            if seed:
                size = np.minimum(size, np.maximum(np.abs(x), min(size, 1)))
            directions[variable] = noise(x.shape, 31 * seed + i) * size
        return directions

    def along(self, variables: Sequence[Variable], seed: int) -> Projection:
        """Compare along a random direction in these variables."""
        direction = self.direction(variables, seed)
        terms = (self.gradient(v) * d for v, d in direction.items())
        sums, norms = np.array([(term.sum(), norm(term)) for term in terms]).T

        def change(step: float) -> float:
            return self.change({v: self.point[v] + step * d for v, d in direction.items()})

        return compare(change, sums.sum(), norm(norms), self.size, self._rounded)

    def nearby(self) -> Projection:
        """Compare at a point close by, where no input sits exactly on a kink."""
        direction = self.direction(self.variables, 9)
        point = {v: self.point[v] + 1e-2 * d for v, d in direction.items()}
        try:
            records = self.run.record(self.needs(self.run.study), point)
        except RunError:
            return Projection("unresolved")
        return WholeCheck(self.run, records, point).along(self.variables, 3)

    def one_by_one(self, variable: Variable, places: Array) -> Judge:
        x = np.array(self.point[variable], order="C")
        loss = self.run.repeater(
            self.root, self._taps, {**self.point, variable: x}, 2 * places.size
        )
        base, size = loss().item(), self.size

        def change(moved: Array) -> tuple[float, float]:
            try:
                return self.scale * (loss().item() - base), size
            except RunError:
                return np.nan, size

        claimed = self.gradient(variable).ravel()[places]
        return judge_one_by_one(change, x, places, claimed, abs(self.value))

    def at_element(self, variable: Variable, steps: Steps, place: int) -> Projection:
        """Compare for one element of a value in the middle of the program."""
        gradient = self.run.study.gradients[variable]
        records = self.run.record([variable, gradient])
        base, claimed = records[variable][steps], np.ravel(records[gradient][steps])[place]
        unit = max(abs(np.ravel(base)[place]), min(typical_size(base), 1))

        def change(step: float) -> float:
            def nudge(at: Steps, value: Any) -> Any:
                moved = np.array(value)
                if at == steps:
                    moved.flat[place] += step * unit
                return moved

            return self.change({}, {variable: nudge})

        return compare(change, claimed * unit, abs(claimed * unit), self.size, self._rounded)

    def switches(self, direction: Point) -> Iterator[tuple[Operator, Steps]]:
        """The `where`s and `cond`s whose choice the least move along a direction changes."""
        choosers = [
            op for op in self.run.study.ops if meaning(op) in ("where", "cond") and op.inputs[0].op
        ]
        conditions = [op.inputs[0] for op in choosers]
        here = self.run.record(conditions)
        for step in (1e-7, -1e-7):
            there = self.run.record(
                conditions, {v: self.point[v] + step * d for v, d in direction.items()}
            )
            for op, condition in zip(choosers, conditions, strict=True):
                for steps, value in here[condition].items():
                    if steps in there[condition] and np.any(value != there[condition][steps]):
                        yield op, steps


def _holding(values: dict[Steps, Any]) -> Tap:
    return lambda steps, value: values.get(steps, value)


def compare(
    change: Callable[[float], float], claimed: float, scale: float, size: float, rounded: float
) -> Projection:
    """Judge a claimed slope of a scalar function. `scale` is the size that such slopes have.

    `size` is the function's, and `rounded` that of the terms which may have cancelled where it
    looks flat.
    """
    kinked = False
    for step in (1e-6, 1e-9, 1e-4):
        left, right = -change(-step) / step, change(step) / step
        slope, bend, rounding = (
            (left + right) / 2,
            abs(right - left),
            4 * ROUNDINGS * EPSILON * size / step,
        )
        gap, tolerance = abs(slope - claimed), bend + rounding
        if gap <= tolerance + 1e-6 * scale and tolerance <= 5e-3 * scale + 1e-300 * (
            slope == claimed
        ):
            return Projection("agrees", claimed, slope)
        if slope == claimed == 0 and bend == 0:
            return Projection("agrees")
        if not gap + bend > 100 * rounding:
            continue
        closer_left, closer_right = -change(-step / 4) / step * 4, change(step / 4) / step * 4
        moved = abs(closer_left - left) + abs(closer_right - right)
        steady = moved + bend <= 1e-3 * abs(slope) + 16 * rounding  # chaos and jumps are not
        faint = gap * step < 1e3 * EPSILON * (size if slope else rounded)
        if steady and not faint and gap > 1e3 * (tolerance + moved) + 1e-4 * scale:
            return Projection("differs", claimed, slope)
        if moved < 1e-2 * bend and bend > 100 * rounding:  # a smooth bend shrinks with the step
            kinked = True
            break
    return Projection("kinked" if kinked else "unresolved", claimed, slope)
