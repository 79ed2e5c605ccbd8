"""Judging claimed slopes against one-sided differences, element by element.

At any step the true slope lies between the left and the right difference, at a kink too. So a
claim is verified by a step at which that interval is narrow and holds it, and is wrong only if
two steps agree on an interval that does not. Nothing here is a fixed absolute tolerance.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fluidnb.debugger.progress import with_progress
from fluidnb.program import Array

EPSILON = float(np.finfo(np.float64).eps)
ROUNDINGS = 4  # how many units in the last place a kernel's result may be off
RESOLUTION = 2e-3  # a slope is verified only if an error of this relative size would have shown
SLACK = 1e-5  # smaller relative errors are taken for a rounded constant, such as 3.14159


class Verdict(IntEnum):
    UNRESOLVED = 0
    VERIFIED = 1
    KINK = 2  # the claim lies between one-sided slopes that differ
    WRONG = 3
    FAINT = 4  # wrong, but by so little that rounding inside the kernel could be the cause


class Differences(NamedTuple):
    """Slopes to the two sides at one step size; NaN on a side that is out of the domain."""

    left: Array
    right: Array
    noise: Array  # how far rounding can move them
    step: Array


def step_sizes(x: Array, y_size: float, epsilon: float) -> Iterator[Array]:
    """Steps to try for each element: ordinary ones first, then those for tiny or huge values."""
    size = np.abs(x)
    size = np.where(np.isfinite(size), size, 0)
    typical = float(size.mean()) if size.any() else 1.0
    wide, own = np.maximum(size, typical), np.where(size > 0, size, typical)
    base = 2e-6 if epsilon == EPSILON else 1e-3
    yield base * 2 * wide
    yield np.maximum(base / 30 * np.minimum(own, 1), 8 * epsilon * size)
    for factor in (1, 100):
        yield base * factor * own
        yield np.maximum(base * factor, 8 * epsilon * size)
    yield 1e-2 * wide
    yield from (np.maximum(factor * y_size, base * own) for factor in (base, 100 * base))
    yield from (np.maximum(tiny * own, 8 * epsilon * size) for tiny in (1e-12, 1e-18))


class Judge:
    """Takes in one step size after another, until each element has a verdict."""

    def __init__(self, claimed: Array, magnitude: Array, epsilon: float) -> None:
        """`magnitude` bounds the numbers that the function may handle inside, for each element."""
        self.claimed, self._magnitude, self._epsilon = claimed, magnitude, epsilon
        self.verdicts = np.zeros(claimed.size, np.int8)
        self.numeric = np.full(claimed.size, np.nan)
        self.near_kink = np.zeros(claimed.size, bool)
        finite = np.isfinite(claimed)
        self.open = np.flatnonzero(finite)
        self._floor = 1e-4 * float(np.abs(claimed[finite]).mean()) if self.open.size else 0.0
        self._earlier: list[tuple[Array, ...]] = []

    def consider(self, differences: Differences) -> None:
        """Take in differences for the elements in `open`."""
        left, right, noise, step = differences
        places, claimed = self.open, self.claimed[self.open]
        low, high = np.fmin(left, right), np.fmax(left, right)
        size = np.abs(claimed)
        gap = np.maximum(low - claimed, claimed - high) - noise - SLACK * size
        width = high - low
        # A claim of 0 has no size of its own to measure the resolution by.
        scale = np.where(claimed == 0, max(self._floor, 1e-3), np.maximum(size, self._floor))
        verified = (gap <= 0) & (width + noise <= RESOLUTION * scale)
        if not self._earlier:
            self.numeric[places] = (low + high) / 2
            on_one_side = np.fmin(np.abs(left - claimed), np.abs(right - claimed)) < 1e-4 * width
            self.near_kink[places] = ~verified & on_one_side & (width > 1e3 * noise)
        verdicts = verified.astype(np.int8)
        for low_before, high_before, noise_before, gap_before, step_before in self._earlier:
            moved = np.abs(low - low_before) + np.abs(high - high_before)
            blur = noise + noise_before
            distinct = np.maximum(step, step_before) > 3 * np.minimum(step, step_before)
            stays_wide = (moved + blur < 0.1 * width) | (width > 2 * (high_before - low_before)) & (
                step < step_before
            ) & (width > 1e3 * noise)
            kink = distinct & (gap <= 0) & (gap_before <= 0) & stays_wide
            # Slopes that grow as the step shrinks come from a feature finer than either step.
            steep, steep_before = np.maximum(-low, high), np.maximum(-low_before, high_before)
            grows = np.where(step < step_before, steep / steep_before, steep_before / steep) > 2
            least = np.minimum(gap, gap_before)
            wrong = distinct & (moved + blur < 0.25 * least) & ~(grows & (moved > 2 * blur))
            effect = least * np.maximum(step, step_before)
            faint = (
                effect
                < (1e3 if self._epsilon == EPSILON else 8) * self._epsilon * self._magnitude[places]
            )
            undecided = (verdicts == Verdict.UNRESOLVED) | (verdicts == Verdict.FAINT)
            verdicts[undecided & kink] = Verdict.KINK
            verdicts[undecided & wrong] = np.where(faint, Verdict.FAINT, Verdict.WRONG)[
                undecided & wrong
            ]
        decided = verdicts != Verdict.UNRESOLVED
        self.verdicts[places[decided]] = verdicts[decided]
        if self._earlier:
            better = decided & (
                verified | (noise < self._earlier[0][2]) | np.isnan(self.numeric[places])
            )
            self.numeric[places[better]] = ((low + high) / 2)[better]
        still = ~decided | (verdicts == Verdict.FAINT)  # a larger step may yet settle a faint one
        self.open = places[still]
        self._earlier.append((low, high, noise, gap, step))
        self._earlier = [tuple(array[still] for array in rung) for rung in self._earlier]


def judge_one_by_one(
    change: Callable[[Array], tuple[float, float]],
    x: Array,
    places: Array,
    claimed: Array,
    y_size: float,
    epsilon: float = EPSILON,
) -> Judge:
    """Judge a scalar function's slopes for some elements of x, moving one at a time.

    `change(moved)` gives the function's change from x, and the size of the terms that changed.
    """
    magnitude = np.maximum(np.abs(x.ravel()[places]), max(y_size, 1))
    judge = Judge(claimed, magnitude, epsilon)
    moved = np.array(x, order="C")
    flat = moved.reshape(-1)
    for sizes in step_sizes(x, y_size, epsilon):
        if not judge.open.size:
            break
        rows = []
        for place in with_progress(places[judge.open], "Checking elements"):
            value, sides, noise = flat[place], [], 0.0
            step = (value + sizes.flat[place]) - value
            for signed in (-step, step):
                flat[place] = value + signed
                delta, terms = change(moved)
                sides.append(delta / signed if np.isfinite(delta) else np.nan)
                noise = max(noise, ROUNDINGS * epsilon * terms / step)
            flat[place] = value
            rows.append((*sides, noise, step))
        judge.consider(Differences(*np.array(rows).T))
    return judge
