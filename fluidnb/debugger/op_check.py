"""Checking one op's rule for one input, against differences of the op's own outputs.

One random projection settles nearly every case at the cost of two evaluations. Only what it
leaves in doubt goes on: element by element if the op is elementwise, else to finer projections.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fluidnb.debugger.noise import noise, norm
from fluidnb.debugger.probes import Probe, could_be_elementwise
from fluidnb.debugger.slopes import (
    EPSILON,
    RESOLUTION,
    ROUNDINGS,
    SLACK,
    Differences,
    Judge,
    Verdict,
    judge_one_by_one,
    step_sizes,
)
from fluidnb.program import Array, RunError

_QUICK_STEP = 3e-7
_FEW = 64  # up to this many elements, an elementwise op is judged one by one from the start


@dataclass
class Outcome:
    """How many of an op's slopes for one input got each verdict."""

    verified: int = 0
    unresolved: int = 0
    wrong: bool = False
    faint: bool = False
    at_kink: bool = False  # what is wrong is the slope at a kink or a tie
    kinks: Array = field(default_factory=lambda: np.zeros(0, int))  # places in the flat output
    near_kinks: Array = field(default_factory=lambda: np.zeros(0, int))
    judge: Judge | None = None  # if it was judged element by element


class _Sides(NamedTuple):
    step: Array
    left: Array  # the outputs' change from the left up to x, and from x to the right
    right: Array


class _Move(NamedTuple):
    """How each output answers a step in one direction."""

    step: Array
    change: Array
    error: Array
    allowed: Array  # the error up to which it counts as smooth
    typical: float
    smooth: Array
    kinked: Array


def joined(arrays: Sequence[Array]) -> Array:
    return arrays[0].ravel() if len(arrays) == 1 else np.concatenate([a.ravel() for a in arrays])


class OpCheck:
    """A probe, with its outputs as one flat vector, and the rule's answer to a random upstream."""

    def __init__(self, probe: Probe, elementwise: bool, epsilon: float = EPSILON) -> None:
        self.probe, self.epsilon = probe, epsilon
        self.elementwise = elementwise and could_be_elementwise(probe.op)
        outputs = probe.forward()
        self.shapes = [y.shape for y in outputs]
        self.y = joined(outputs)
        self.upstream = noise(self.y.shape, 1)
        self.results = self.backward(self.upstream)

    def backward(self, upstream: Array) -> dict[int, Array]:
        if len(self.shapes) == 1:
            return self.probe.backward([upstream.reshape(self.shapes[0])])
        pieces = np.split(upstream, np.cumsum([np.prod(s, dtype=int) for s in self.shapes])[:-1])
        return self.probe.backward([p.reshape(s) for p, s in zip(pieces, self.shapes, strict=True)])

    def forward(self, index: int, value: Array) -> Array:
        return joined(self.probe.forward(index, value))

    def on(self, probe: Probe) -> OpCheck:
        return OpCheck(probe, self.elementwise, self.epsilon)

    @cached_property
    def y_size(self) -> float:
        return float(np.abs(self.y[np.isfinite(self.y)]).max(initial=0))

    def spread(self, index: int, array: Array) -> Array:
        """An array shaped like an input of an elementwise op, with an entry for each output."""
        shape = self.shapes[0]
        return np.broadcast_to(self.probe.aligned(index, array, len(shape)), shape).ravel()

    def outcome(self, index: int, wary: bool = False) -> Outcome:
        """`wary` is for a user's rule: it also looks where these inputs could hide a mistake."""
        outcome = self._outcome(index)
        if wary and not outcome.wrong and not outcome.kinks.size and outcome.judge is None:
            outcome.wrong = self._is_wrong_where_small(index)
        # Rounding may explain a tiny gap here, or hide a real one, and so may a factor that is
        # still all zeros. A rule that is wrong on ordinary values of the same signs is wrong.
        doubtful = outcome.faint or (outcome.unresolved and not outcome.verified)
        idle = wary and any(not self.probe.inputs[i].any() for i in self.probe.varied)
        if not outcome.wrong and (doubtful or idle):
            with suppress(RunError):
                outcome.wrong = self.on(self.moderated())._outcome(index).wrong
        return outcome

    def moderated(self) -> Probe:
        """The probe at values of ordinary size. Fixed inputs, such as targets, stay as they are."""
        inputs = list(self.probe.inputs)
        for i in self.probe.varied:
            x, ordinary = inputs[i], 0.6 * noise(inputs[i].shape, 5 + i)
            inputs[i] = np.where(x == 0, 0, np.copysign(ordinary, x)) if x.any() else ordinary
        return replace(self.probe, inputs=inputs)

    def judge_elements(self, index: int, places: Array) -> Judge:
        """Judge the gradient at some elements of an input, by moving each alone."""
        upstream, y = np.where(np.isfinite(self.y), self.upstream, 0), self.y

        def change(moved: Array) -> tuple[float, float]:
            delta = np.where(upstream == 0, 0, self.forward(index, moved) - y)
            return float(delta @ upstream), norm(y[delta != 0]) if delta.any() else self.y_size

        x = np.array(self.probe.inputs[index], order="C")
        claimed = self.probe.gradient(index, self.results).ravel()[places]
        return judge_one_by_one(change, x, places, claimed, self.y_size, self.epsilon)

    def _is_wrong_where_small(self, index: int) -> bool:
        """A projection does not see a slope that is far smaller than the others."""
        sizes = np.abs(self.probe.gradient(index, self.results)).ravel()
        small = np.flatnonzero((sizes > 0) & (sizes < 1e-3 * sizes.max(initial=0)))
        if self.is_one_by_one(index) or 10 * small.size < sizes.size:  # a few are chance
            return False
        judge = self.judge_elements(index, small[:: small.size // 6 + 1])
        return bool((judge.verdicts == Verdict.WRONG).any())

    def is_one_by_one(self, index: int) -> bool:
        result = self.results.get(index)
        return self.elementwise and (result is None or result.shape == self.shapes[0])

    def _outcome(self, index: int) -> Outcome:
        if not self.y.size or not self.probe.inputs[index].size:
            return Outcome()
        one_by_one = self.is_one_by_one(index)
        if not (one_by_one and self.y.size <= _FEW) and self._clearly_right(index):
            return Outcome(verified=self.y.size)
        return self.by_element(index) if one_by_one else self._by_projection(index)

    def _clearly_right(self, index: int) -> bool:
        x, y = self.probe.inputs[index], self.y
        step = noise(x.shape, 2) * (_QUICK_STEP * (norm(x) / x.size**0.5 or 1))
        after, before = self.forward(index, x + step), self.forward(index, x - step)
        change, bend = after - before, after + before
        bend -= y
        bend -= y
        claimed = 2 * np.vdot(self.probe.gradient(index, self.results), step)
        tolerance = 4 * norm(bend) + ROUNDINGS * self.epsilon * norm(y)
        # Large outputs must not drown small ones: ask for the resolution of the lowest tenth.
        sample = np.abs(change[:: change.size // 512 | 1])
        sample = np.sort(sample[sample > 0])
        resolved = sample.size > 0 and tolerance <= 10 * RESOLUTION * sample[sample.size // 10]
        resolved = resolved and tolerance <= 0.1 * RESOLUTION * norm(change)
        return bool(resolved and abs(claimed - self.upstream @ change) <= tolerance)

    def _sides(self, index: int, step: Array) -> _Sides:
        x = self.probe.inputs[index]
        step = np.where(np.isfinite(x), (x + step) - x, 0)  # the step that floats really take
        left, right = self.y - self.forward(index, x - step), self.forward(index, x + step) - self.y
        return _Sides(step, left, right)

    def by_element(self, index: int) -> Outcome:
        x, y = self.probe.inputs[index], self.y
        result, size = self.results.get(index), np.abs(self.spread(index, x))
        claimed = np.zeros(y.size) if result is None else result.ravel() / self.upstream
        claimed[~np.isfinite(y + size)] = np.nan
        judge = Judge(claimed, np.maximum(np.maximum(size, np.abs(y)), 1), self.epsilon)
        for sizes in step_sizes(x, self.y_size, self.epsilon):
            sides, places = self._sides(index, sizes), judge.open
            step = self.spread(index, sides.step)[places]
            left, right = (
                np.where(np.isinf(d), np.nan, d) for d in (sides.left[places], sides.right[places])
            )
            terms = np.abs(y[places]) + np.fmax(np.abs(left), np.abs(right))
            judge.consider(
                Differences(
                    left / step, right / step, ROUNDINGS * self.epsilon * terms / step, step
                )
            )
            if not judge.open.size or (judge.verdicts == Verdict.WRONG).any():
                break
        counts = np.bincount(judge.verdicts[np.isfinite(claimed)], minlength=len(Verdict))
        return Outcome(
            verified=counts[Verdict.VERIFIED] + counts[Verdict.KINK],
            unresolved=counts[Verdict.UNRESOLVED] + counts[Verdict.FAINT],
            wrong=counts[Verdict.WRONG] > 0,
            faint=counts[Verdict.FAINT] > 0,
            kinks=np.flatnonzero(judge.verdicts == Verdict.KINK),
            near_kinks=np.flatnonzero(judge.near_kink & (judge.verdicts == Verdict.VERIFIED)),
            judge=judge,
        )

    def _claim(self, index: int, upstream: Array, step: Array) -> tuple[float, float]:
        """The change in upstream · y that the rule predicts for a step, and its terms' size."""
        terms = self.probe.gradient(index, self.backward(upstream)) * step
        terms = np.where(step == 0, 0, terms)
        return float(terms.sum()), norm(terms)

    def _by_projection(self, index: int) -> Outcome:
        """Find the outputs that are smooth at two steps, and test those tightly, together."""
        x, outcome = self.probe.inputs[index], Outcome()
        movable = np.isfinite(self.probe.gradient(index, self.results))
        magnitude = max(1.0, self.y_size, float(np.abs(x[np.isfinite(x)]).max(initial=0)))
        pending, kinked = np.isfinite(self.y), np.zeros(self.y.size, bool)
        gaps: list[float] = []
        for rung, sizes in enumerate(step_sizes(x, self.y_size, self.epsilon)):
            move = self._move(index, sizes * noise(x.shape, 3 + rung) * movable, pending)
            if rung < 2:
                kinked |= pending & move.kinked
            smooth = pending & move.smooth
            verified, gap = self._project(index, move, smooth)
            if gap and not gaps:
                tangled = smooth & ~self._adds_up(index, move, sizes * movable)
                if tangled.any():
                    kinked, smooth = kinked | tangled, smooth & ~tangled
                    verified, gap = self._project(index, move, smooth)
            outcome.verified += int(smooth.sum()) * verified
            pending &= ~(kinked | (smooth & verified))
            gaps = [*gaps, gap] if gap else gaps if pending.any() else []
            outcome.faint = len(gaps) > 1
            outcome.wrong = outcome.faint and max(gaps) > 1e4 * self.epsilon * magnitude
            if outcome.wrong or not pending.any():
                break
        outcome.unresolved, outcome.kinks = int(pending.sum()), np.flatnonzero(kinked)
        if kinked.any() and not outcome.wrong:
            outcome.verified += outcome.kinks.size
            outcome.wrong = outcome.at_kink = not self._kinks_hold(index, kinked, movable)
        return outcome

    def _move(self, index: int, direction: Array, among: Array) -> _Move:
        far, near = self._sides(index, direction), self._sides(index, direction / 4)
        change, bend = (far.left + far.right) / 2, far.right - far.left
        size = np.abs(change)
        rounding = ROUNDINGS * self.epsilon * (np.abs(self.y) + size)
        # A smooth output's change is in proportion to the step, and its bend to the square.
        error = np.abs(change - 2 * (near.left + near.right))
        error += np.abs(bend - 16 * (near.right - near.left)) / 4
        moving = size[among & (size > 0) & (size < np.inf)]
        typical = float(np.median(moving[:: moving.size // 512 | 1])) if moving.size else 0.0
        allowed = 1e-4 * np.maximum(size, typical) + 8 * rounding
        smooth = (error <= allowed) & np.isfinite(error)
        # At a kink, each side is a straight line of its own.
        crooked = np.abs(far.left - 4 * near.left) + np.abs(far.right - 4 * near.right)
        kinked = ~smooth & (crooked < 1e-3 * np.abs(bend))
        return _Move(far.step, change, error + rounding, allowed, typical, smooth, kinked)

    def _project(self, index: int, move: _Move, outputs: Array) -> tuple[bool, float]:
        """Whether the rule is verified for these outputs; if it is clearly off, by how much."""
        damping = np.maximum(np.abs(move.change) / (30 * move.typical or np.inf), 1)
        upstream = np.where(outputs, self.upstream / damping, 0)
        change, error = (np.where(outputs, a, 0) * upstream for a in (move.change, move.error))
        claimed, terms = self._claim(index, upstream, move.step)
        gap, tolerance, scale = (
            abs(claimed - change.sum()),
            4 * norm(error),
            max(norm(change), terms),
        )
        resolved = tolerance <= (RESOLUTION * scale or 1e-6 * norm(move.step) * outputs.size**0.5)
        verified = resolved and gap <= tolerance + SLACK / 3 * scale
        return bool(verified), gap if gap > 10 * tolerance + SLACK * scale else 0

    def _adds_up(self, index: int, move: _Move, sizes: Array) -> Array:
        """Which outputs are linear in the step. A tied median is, but only along each line."""
        x = self.probe.inputs[index]
        linear = np.ones(self.y.size, bool)
        for seed in range(3):
            aside = x + sizes * noise(x.shape, 15 + seed)
            change = self.forward(index, aside + move.step) - self.forward(index, aside)
            linear &= np.abs(change - move.change) <= 100 * move.allowed
        return linear

    def _kinks_hold(self, index: int, kinked: Array, movable: Array) -> bool:
        """Whether the rule picks slopes that the op has on some side of its kinks and ties."""
        x = self.probe.inputs[index]
        size = next(step_sizes(x, self.y_size, self.epsilon)).min() * movable
        # Moving all elements alike keeps ties tied, so their shares must add up to the whole.
        together = self._sides(index, size)
        steady = kinked & (np.abs(together.right - together.left) < 1e-4 * np.abs(together.right))
        if steady.any():
            upstream = self.upstream * steady
            change = np.where(steady, together.right, 0) * upstream
            if abs(self._claim(index, upstream, together.step)[0] - change.sum()) > 1e-2 * norm(
                change
            ):
                return False
        sides = self._sides(index, size * noise(x.shape, 4))
        for place in np.flatnonzero(kinked)[:: max(1, int(kinked.sum()) // 2)][:2]:
            claimed, terms = self._claim(index, 1.0 * (np.arange(kinked.size) == place), sides.step)
            slopes = [sides.left[place], sides.right[place]]
            for seed in range(33):
                margin = 1e-3 * max(terms, *map(abs, slopes))
                if min(slopes) - margin <= claimed <= max(slopes) + margin:
                    break
                # A sort or a median has more pieces than two sides show: look around the point.
                nearby = x + 30 * size * noise(x.shape, 20 + seed)
                after, before = (
                    self.forward(index, nearby + sides.step),
                    self.forward(index, nearby),
                )
                slopes.append(after[place] - before[place])
            else:
                return False
        return True
