"""Checking a captured program's loss and gradients against those of the real run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fluidnb.backward.generate import generate
from fluidnb.backward.paths import Stops
from fluidnb.debugger.foreign import caveats_of
from fluidnb.debugger.noise import norm
from fluidnb.debugger.report import names
from fluidnb.executor.feeding import read_feed
from fluidnb.executor.lowering import Options
from fluidnb.executor.plan import Plan
from fluidnb.importers.pytorch.tape import Leaf
from fluidnb.importers.pytorch.tensors import to_array
from fluidnb.program import Array, GradientError, RunError, Variable
from fluidnb.program.copying import copy_program

_ROUNDINGS = 200  # units in the last place, relative to an array's norm
_CHUNK = 2**16


@dataclass
class Eager:
    loss: Array
    gradients: dict[Leaf, Tensor | None]
    failure: Exception | None = None  # what PyTorch's backward pass raised


class _Difference(NamedTuple):
    variable: Variable
    gap: float  # relative to its size
    is_rounding: bool


def compare(
    loss: Variable,
    feed: Mapping[str, Array],
    eager: Eager,
    variables: Mapping[Leaf, Variable],
    precision: float,
) -> None:
    """Warn of any difference, and keep it with the program, so that no report on it is `ok`."""
    try:
        with np.errstate(all="ignore"):
            differing = [*_differences(loss, feed, eager, variables, precision)]
    except RunError as cause:
        if eager.failure is None:
            raise
        raise GradientError(
            f"PyTorch's backward pass fails. {cause.problem}",
            "Mend it there first.",
            source=cause.source,
        ) from eager.failure
    if eager.failure is not None:
        _warn(loss, f"PyTorch's own backward pass fails on this model: {eager.failure}", True)
    if differing:
        first, gap, _ = differing[0]
        what = "loss" if first is loss else f"gradient of {names([d.variable for d in differing])}"
        is_rounding = all(difference.is_rounding for difference in differing)
        reason = (
            "The model magnifies rounding errors that much, so both results are equally good."
            if is_rounding
            else "The cause may be code that is not repeatable, a write through `.numpy()`, a "
            "hook on a `grad_fn`, work in another thread, or a chaotic RNN."
        )
        problem = f"The captured program does not match PyTorch: the {what} differs by {gap:.2g}"
        _warn(loss, f"{problem} of its size. {reason}", not is_rounding)


def _warn(loss: Variable, problem: str, spoils_reports: bool) -> None:
    caveats_of(loss.program).extend([problem] * spoils_reports)
    warnings.warn(problem, RuntimeWarning, stacklevel=5)


def _differences(
    loss: Variable,
    feed: Mapping[str, Array],
    eager: Eager,
    variables: Mapping[Leaf, Variable],
    precision: float,
) -> Iterator[_Difference]:
    """Where the loss or a gradient differs by more than a few roundings."""
    copy = copy_program(loss.program)  # the user's program gets no backward pass
    expected = {variables[leaf]: gradient for leaf, gradient in eager.gradients.items()}
    eager.gradients.clear()
    found = generate(copy[loss], [copy[v] for v in expected], Stops()).gradients
    results = {loss: copy[loss]} | {v: found[copy[v]] for v in expected if copy[v] in found}
    tolerance = min(_ROUNDINGS * precision, 0.05)
    measured: dict[Variable, tuple[float, float]] = {}
    doubtful: dict[Variable, Array] = {}

    def measure(variable: Variable, ours: Array) -> None:
        """Both gradients are let go at once, so that a large model's are never held twice."""
        if variable is loss:
            theirs = eager.loss
        else:
            theirs = np.zeros(()) if (g := expected.pop(variable)) is None else to_array(g)
        size, gap = measured[variable] = _size_and_gap(ours, theirs)
        if gap > tolerance * size and (variable is loss or eager.failure is None):
            doubtful[variable] = np.array(ours)

    _visit(results, feed, measure, double=False)
    for variable in [*expected]:
        measure(variable, np.zeros(()))
    # Terms that cancel, as in a bias before a normalisation, leave the rounding of larger ones.
    floor = 1e-2 * max((size for v, (size, _) in measured.items() if v is not loss), default=0)
    sizes = {v: max(measured[v][0], floor * (v is not loss)) for v in doubtful}
    beyond = [v for v in (loss, *variables.values()) if v in sizes]
    beyond = [v for v in dict.fromkeys(beyond) if measured[v][1] > tolerance * sizes[v]]
    exact: dict[Variable, Array] = {}  # how far does this model magnify rounding?
    _visit({v: results[v] for v in beyond if v in results}, feed, exact.__setitem__, double=True)
    for variable in beyond:
        ours, gap = doubtful[variable], measured[variable][1]
        is_rounding = gap < 30 * _size_and_gap(exact.get(variable, ours), ours)[1] < np.inf
        if not is_rounding or gap > 1e-2 * sizes[variable]:
            yield _Difference(variable, gap / (sizes[variable] or 1), is_rounding)


def _visit(
    results: Mapping[Variable, Variable],
    feed: Mapping[str, Array],
    visit: Callable[[Variable, Array], None],
    double: bool,
) -> None:
    """Compute each result, and hand it over with its key as soon as it exists."""
    owners: dict[Variable, list[Variable]] = {}
    for key, result in results.items():
        owners.setdefault(result, []).append(key)

    def tap(keys: list[Variable], steps: object, value: Array) -> Array:
        for key in keys:
            visit(key, np.asarray(value))
        return value

    if owners:
        program = next(iter(owners)).program
        plan = Plan(program, [], Options(True, double, tuple(owners)))
        plan.run(read_feed(program, feed), [partial(tap, keys) for keys in owners.values()])


def _size_and_gap(ours: Array, theirs: Array) -> tuple[float, float]:
    """The norms of `theirs` and of the difference, which is infinite if only one is finite."""
    a, b = (array.reshape(-1) for array in np.broadcast_arrays(ours, theirs))
    size = gap = 0.0
    for start in range(0, a.size, _CHUNK):  # in pieces that stay in the cache
        x, y = a[start : start + _CHUNK], b[start : start + _CHUNK]
        difference = x - y
        if not np.isfinite(part := norm(difference)):
            if np.isfinite(x).all() != np.isfinite(y).all():
                return size, np.inf
            finite = np.isfinite(difference)
            y, part = y[finite], norm(difference[finite])
        size, gap = math.hypot(size, norm(y)), math.hypot(gap, part)
    return size, gap
