"""Checking a captured program's loss and gradients against those of the real run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
        cause = (
            "The model magnifies rounding errors that much, so both results are equally good."
            if is_rounding
            else "The cause may be code that is not repeatable, a write through `.numpy()`, a "
            "module's backward hook, or a chaotic RNN."
        )
        problem = f"The captured program does not match PyTorch: the {what} differs by {gap:.2g}"
        _warn(loss, f"{problem} of its size. {cause}", not is_rounding)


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
    wanted = {variables[leaf]: gradient for leaf, gradient in eager.gradients.items()}
    found = generate(copy[loss], [copy[v] for v in wanted], Stops()).gradients
    fetches = {loss: copy[loss]} | {v: found[copy[v]] for v in wanted if copy[v] in found}

    def run(double: bool) -> dict[Variable, Array]:
        plan = Plan(copy.program, [*fetches.values()], Options(True, double))
        return dict(
            zip(fetches, map(np.asarray, plan.run(read_feed(copy.program, feed))), strict=True)
        )

    ours, exact = run(double=False), None
    expected = {loss: eager.loss}
    for variable, gradient in () if eager.failure else wanted.items():
        if gradient is not None or variable in ours:
            expected[variable] = np.zeros(()) if gradient is None else to_array(gradient)
    measured = {v: _size_and_gap(ours.get(v, np.zeros(())), a) for v, a in expected.items()}
    # Terms that cancel, as in a bias before a normalisation, leave the rounding of larger ones.
    floor = 1e-2 * max((size for v, (size, _) in measured.items() if v is not loss), default=0)
    for variable, (size, gap) in measured.items():
        size = max(size, floor * (variable is not loss))
        if gap > min(_ROUNDINGS * precision, 0.05) * size:
            exact = exact or run(double=True)  # how far does this model magnify rounding?
            own = ours.get(variable, np.zeros(()))
            is_rounding = gap < 30 * _size_and_gap(exact.get(variable, own), own)[1] < np.inf
            if not is_rounding or gap > 1e-2 * size:
                yield _Difference(variable, gap / (size or 1), is_rounding)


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
