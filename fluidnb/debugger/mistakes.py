"""Saying what a wrong gradient looks like: the sign, a factor, a transpose, a region."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fluidnb.debugger.noise import noise, norm
from fluidnb.debugger.op_check import OpCheck, Outcome
from fluidnb.debugger.report import Element, show_position
from fluidnb.debugger.slopes import Judge, Verdict
from fluidnb.debugger.study import Steps
from fluidnb.program import Array, RunError


class Mistake(NamedTuple):
    name: str
    text: str  # completes "The gradient of `op` for `x` ..."


@dataclass
class Evidence:
    """Both gradients at some elements of one input, for the check's upstream gradient.

    For an elementwise op the elements are those of the output, before any sum over broadcasts.
    """

    check: OpCheck
    index: int
    shape: tuple[int, ...]
    places: Array
    analytic: Array
    numeric: Array
    verdicts: Array
    by_output: bool

    @property
    def wrong(self) -> Array:
        return np.isin(self.verdicts, (Verdict.WRONG, Verdict.FAINT))

    @property
    def right(self) -> Array:
        return np.equal(self.verdicts, Verdict.VERIFIED)

    def values(self, index: int) -> Array:
        x = self.check.probe.inputs[index]
        return (self.check.spread(index, x) if self.by_output else x.ravel())[self.places]

    def gradient(self, results: dict[int, Array], index: int | None = None) -> Array:
        index = self.index if index is None else index
        if self.by_output:
            return results.get(index, np.zeros(self.shape))
        return self.check.probe.gradient(index, results)

    def locate(self, place: int) -> tuple[Steps, tuple[int, ...]]:
        """The step of an element, and its position within that step's array."""
        probe = self.check.probe
        position = tuple(map(int, np.unravel_index(place, self.shape)))
        if any(probe.looped) if self.by_output else probe.looped[self.index]:
            return probe.steps[position[0]], position[1:]
        return probe.steps[0], position

    def worst(self, most: int = 3) -> list[Element]:
        gaps = np.where(self.wrong, np.abs(self.analytic - self.numeric), -1)
        values, elements = self.values(self.index), []
        for i in np.argsort(-gaps)[: min(most, int(self.wrong.sum()))]:
            steps, position = self.locate(self.places[i])
            pair = float(self.analytic[i]), float(self.numeric[i])
            elements.append(Element(position, float(values[i]), *pair, steps))
        return elements

    def is_explained_by(self, candidate: Array) -> bool:
        """Whether a gradient computed some other way would have been right."""
        if candidate.size != math.prod(self.shape) or not self.wrong.any():
            return False
        judged = self.wrong | self.right
        return _close(candidate.ravel()[self.places][judged], self.numeric[judged])


def _close(a: Array, b: Array) -> bool:
    return bool(np.all(np.abs(a - b) <= 1e-3 * np.abs(b) + 1e-5 * np.abs(b).max(initial=0)))


def gather_evidence(
    check: OpCheck, index: int, judge: Judge | None, whole: bool = False
) -> Evidence:
    """From the verdicts of an elementwise op, or else by moving elements one at a time."""
    if judge is not None:
        pair = judge.claimed * check.upstream, judge.numeric * check.upstream
        return Evidence(
            check, index, check.shapes[0], np.arange(check.y.size), *pair, judge.verdicts, True
        )
    x, analytic = check.probe.inputs[index], check.probe.gradient(index, check.results).ravel()

    def at(places: Array) -> Evidence:
        one = check.judge_elements(index, places)
        return Evidence(
            check, index, x.shape, places, analytic[places], one.numeric, one.verdicts, False
        )

    most = 256 if whole else 24 if x.size + check.y.size < 20_000 else 6
    if x.size <= max(most, 64):
        return at(np.arange(x.size))
    # Half from where the rule gives something, since a gather's gradient is mostly zeros.
    random, nonzero = np.random.default_rng(0), np.flatnonzero(analytic)
    places = random.choice(x.size, most // 2, replace=False)
    places = np.union1d(places, random.choice(nonzero, min(most // 2, nonzero.size), replace=False))
    evidence = at(places)
    if whole or evidence.wrong.any():
        return evidence
    step = (1e-6 * (norm(x) / x.size**0.5 or 1) * noise(x.shape, 8)).ravel()

    def gap(start: int, stop: int) -> float:
        part = np.zeros(x.size)
        part[start:stop] = step[start:stop]
        claimed = float(analytic[start:stop] @ step[start:stop])
        change = np.nan_to_num(check.forward(index, x + part.reshape(x.shape)) - check.y)
        return abs(float(change @ check.upstream) - claimed)

    start, stop = 0, x.size
    while stop - start > 1:  # few elements are wrong: halve towards the largest gap
        middle = (start + stop) // 2
        start, stop = (start, middle) if gap(start, middle) > gap(middle, stop) else (middle, stop)
    return at(np.union1d(places[:4], [start]))


def name_mistake(
    evidence: Evidence, outcome: Outcome, labels: list[str], also_wrong: list[int]
) -> Mistake:
    """The first description that fits. `labels` name the op's inputs."""
    if outcome.at_kink:
        return Mistake("kink", "is wrong at a kink or a tie: no side of it has that slope")
    return next(
        _candidates(evidence, labels, also_wrong),
        Mistake("unknown", "does not match the numeric one"),
    )


def _candidates(evidence: Evidence, labels: list[str], also_wrong: list[int]) -> Iterator[Mistake]:
    check, index, wrong = evidence.check, evidence.index, evidence.wrong
    if not wrong.any():
        return
    if index not in check.results:
        yield Mistake("missing", "is missing: the rule returns None, but the output depends on it")
    mine = evidence.gradient(check.results)
    if mine.any() and np.array_equal(
        evidence.gradient(check.backward(noise(check.y.shape, 9))), mine
    ):
        yield Mistake("upstream_ignored", "ignores the upstream gradient: the rule never uses `dy`")
    ratio = _ratio(evidence.analytic[wrong], evidence.numeric[wrong])
    others = evidence.right & (evidence.numeric != 0)
    everywhere = ratio is not None and _close(
        evidence.analytic[others], ratio * evidence.numeric[others]
    )
    scaled = _scaled(evidence, ratio) if ratio is not None and everywhere else None
    for other in (i for i in also_wrong if i in check.results):
        theirs = evidence.gradient(check.results, other)
        if theirs.shape == mine.shape and evidence.is_explained_by(theirs):
            text = f"is swapped with that for `{labels[other]}`"
            if scaled and scaled.name == "sign":  # as in a - b, where the two look the same
                yield Mistake("swapped", f"{scaled.text}, or {text}")
            yield Mistake("swapped", f"{text}: the inputs are mixed up")
    if scaled:
        yield scaled
    if any(map(evidence.is_explained_by, _transposes(evidence, mine))):
        yield Mistake(
            "transposed", "is transposed, or is computed with a transpose too many or too few"
        )
    if _loses_repeats(evidence):
        yield Mistake(
            "not_accumulated",
            "is not accumulated over repeated indices: one use overwrites the others",
        )
    if evidence.right.any():
        how = "is wrong" if ratio is None else _by(ratio)
        if region := _region(evidence, labels):
            yield Mistake("region", f"{how} only where {region}")
        yield Mistake("elements", f"{how} only {_elements(evidence)}")


def _ratio(analytic: Array, numeric: Array) -> float | None:
    if not numeric.any():
        return None
    largest = np.abs(numeric).argmax()
    ratio = float(analytic[largest] / numeric[largest])
    return ratio if _close(analytic, ratio * numeric) else None


def _by(ratio: float) -> str:
    if ratio == 0:
        return "is zero"
    return "has the wrong sign" if abs(ratio + 1) < 1e-4 else f"is off by a factor of {ratio:.5g}"


def _scaled(evidence: Evidence, ratio: float) -> Mistake:
    if ratio == 0 or abs(ratio + 1) < 1e-4:
        return Mistake("sign" if ratio else "zero", _by(ratio))
    probe, check = evidence.check.probe, evidence.check
    instances = len(probe.steps) if any(probe.looped) else 1
    x_size = probe.inputs[evidence.index].size // (instances if probe.looped[evidence.index] else 1)
    y_size = check.y.size // instances
    # The elements that the op adds up, or that a broadcast makes the rule add up.
    count = max(x_size, y_size) / min(x_size, y_size)
    if count > 1 and abs(ratio * count - 1) < 1e-4:
        return Mistake("mean_for_sum", f"{_by(ratio)} (1/{count:g}): a mean taken for a sum")
    if count > 1 and abs(ratio / count - 1) < 1e-4:
        return Mistake(
            "sum_for_mean", f"{_by(ratio)}: a sum taken for a mean, with no division by {count:g}"
        )
    sizes = {size for x in probe.inputs for size in x.shape if size > 2}
    if any(abs(ratio * size - 1) < 1e-4 for size in sizes):
        return Mistake(
            "factor", f"{_by(ratio)} (1/{1 / ratio:.4g}): perhaps a mean taken for a sum"
        )
    return Mistake("factor", _by(ratio))


def _transposes(evidence: Evidence, mine: Array) -> Iterator[Array]:
    """What the rule would give with its result, its upstream gradient or an input transposed."""
    check, probe = evidence.check, evidence.check.probe

    def flipped(array: Array, looped: bool) -> list[Array]:
        if array.ndim - looped < 2:
            return []
        *lead, rows, columns = array.shape
        as_laid_out = array.reshape(*lead, columns, rows).swapaxes(-1, -2)
        return [array.swapaxes(-1, -2).reshape(array.shape), as_laid_out][: 1 + (rows != columns)]

    yield from flipped(
        mine, any(probe.looped) if evidence.by_output else probe.looped[evidence.index]
    )
    if len(check.shapes) == 1:
        for upstream in flipped(check.upstream.reshape(check.shapes[0]), any(probe.looped)):
            yield evidence.gradient(check.backward(upstream.ravel()))
    for i, x in enumerate(probe.inputs):
        for value in flipped(x, probe.looped[i]) if x.dtype.kind == "f" else ():
            other = replace(probe, inputs=[*probe.inputs[:i], value, *probe.inputs[i + 1 :]])
            with suppress(RunError):
                yield evidence.gradient(check.on(other).results)


def _loses_repeats(evidence: Evidence) -> bool:
    """Whether each wrong element is copied to several outputs, and gets only one's gradient."""
    check, index = evidence.check, evidence.index
    if evidence.by_output:
        return False
    x, indexed = check.probe.inputs[index], any(v.dtype.kind in "iu" for v in check.probe.inputs)
    for place, analytic in [*zip(evidence.places, evidence.analytic, strict=True)]:
        if not evidence.wrong[evidence.places == place][0]:
            continue
        moved = np.array(x, order="C")
        moved.flat[place] += 1e-5 * (abs(moved.flat[place]) or 1)
        slopes = (check.forward(index, moved) - check.y) / (moved.flat[place] - x.flat[place])
        shares = (slopes * check.upstream)[slopes != 0]
        copies = indexed or np.allclose(slopes[slopes != 0], 1, 1e-4)
        if shares.size < 2 or not copies or not np.isclose(shares, analytic, 1e-4, 0).any():
            return False
    return True


def _region(evidence: Evidence, labels: list[str]) -> str | None:
    wrong, right = evidence.wrong, evidence.right
    # A threshold other than 0 needs enough elements on both sides not to be chance.
    telling = (
        math.comb(
            min(int(wrong.sum() + right.sum()), 999), min(int(wrong.sum()), int(right.sum()), 9)
        )
        > 100
    )
    indices = [evidence.index, *(range(len(labels)) if evidence.by_output else ())]
    for index in dict.fromkeys(indices):
        values = evidence.values(index).astype(float)
        for name, numbers in ((labels[index], values), (f"abs({labels[index]})", np.abs(values))):
            bad, good = numbers[wrong], numbers[right]
            for sign, low, high in (("<", bad.max(), good.min()), (">", good.max(), bad.min())):
                if low < high and (telling or low <= 0 <= high):
                    limit = _simplest(low, high)
                    return f"{name} {sign}{'=' * bool((bad == limit).any())} {limit:g}"
    return None


def _simplest(low: float, high: float) -> float:
    """The number with the fewest digits from low to high."""
    if low <= 0 <= high:
        return 0.0
    candidates = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next(number for number in candidates if low <= number <= high)


def _elements(evidence: Evidence) -> str:
    count = int(evidence.wrong.sum())
    bad = np.array([evidence.locate(p)[1] for p in evidence.places[evidence.wrong][:1000]])
    distinct = sorted(set(map(tuple, bad.tolist())))
    if evidence.places.size < math.prod(evidence.shape):
        return f"in certain elements, such as {show_position(distinct[0])}"
    if len(distinct) <= 3:
        return f"in certain elements: {', '.join(map(show_position, distinct)) or 'at some steps'}"
    for axis, column in enumerate(bad.T):
        if len(set(column)) == 1:
            return f"in certain elements, all at index {column[0]} of axis {axis}"
    return f"in certain elements, {count} of {evidence.places.size}"
