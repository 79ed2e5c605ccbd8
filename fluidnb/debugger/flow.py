"""Gradients that vanish or explode through time or depth, and units that pass none."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from fluidnb.control_flow import Loop, LoopDef
from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.noise import norm
from fluidnb.debugger.report import Finding, at_step, count, names
from fluidnb.debugger.study import Records, Study, value_at
from fluidnb.debugger.unrolled import across_steps, unrolled_steps
from fluidnb.program import Array, Operator, Variable

# A step whose gradient is this much below the peak is lost when float32 adds them up.
VANISHED_IN_TIME = 1e-7
EXPLODED_IN_TIME = 1e3  # times the gradient that enters the loop
CHANGE_IN_DEPTH = 1e4  # either way, not counting the two largest single drops and rises

_SQUASHING = {"tanh": 1.0, "sigmoid": 0.25, "softsign": 1.0, "erf": 1.13}  # each one's top slope
_RECTIFYING = ("relu", "relu6", "brelu", "thresholded_relu", "hard_sigmoid")
_SCORING = ("binary_cross_entropy", "cross_entropy", "log")


def through_time(study: Study, records: Records) -> Iterator[Finding]:
    for op in study.ops:
        if op.role != "forward" or not isinstance(op.definition, LoopDef):
            continue
        loop = Loop(op)
        squares: dict[tuple[int, ...], dict[int, float]] = {}  # by outer steps, last step first
        for state in (s for s in loop.states if s in study.gradients):
            for (*outer, t), gradient in records[study.gradients[state]].items():
                sizes = squares.setdefault(tuple(outer), {})
                sizes[t] = math.hypot(sizes.get(t, 0), norm(gradient))
        for outer_steps, sizes in squares.items():
            entering = [
                records[study.gradients[v]].get(outer_steps)
                for v in op.outputs
                if v in study.gradients
            ]
            given = max((norm(g) for g in entering if g is not None), default=0)
            if finding := _in_loop(study.users_op(op), outer_steps, sizes, given):
                yield finding
                break


def _in_loop(
    op: Operator, outer: tuple[int, ...], sizes: dict[int, float], given: float
) -> Finding | None:
    times, norms = list(sizes), np.array(list(sizes.values()))
    if len(times) < 4 or not np.isfinite(norms).all():
        return None
    peak = int(norms.argmax())
    if given and norms[peak] > EXPLODED_IN_TIME * given and peak >= 3:
        first = times[int((norms > EXPLODED_IN_TIME * given).argmax())]
        headline = (
            f"The gradient explodes through time in `{op.type}`: it enters with norm {given:.3g} "
            f"and reaches {norms[peak]:.3g} at step {times[peak]}."
        )
        details = [
            f"It has grown {EXPLODED_IN_TIME:,.0f}-fold by step {first}.",
            "Scale the recurrent weights down, or clip with the optimizer's `clip_norm`.",
        ]
        return Finding("exploding", op, headline, details, (*outer, first))
    # Exact zeros come from padding or a reset, not from decay; a later revival is no vanishing.
    tail = peak + np.flatnonzero(norms[peak:] > 0)
    if tail.size < 4 or norms[tail[-1]] >= VANISHED_IN_TIME * norms[peak]:
        return None
    lost = tail[np.flatnonzero(norms[tail] >= VANISHED_IN_TIME * norms[peak])[-1] + 1]
    rate = (norms[tail[-1]] / norms[peak]) ** (1 / (tail[-1] - peak))
    headline = (
        f"The gradient vanishes through time in `{op.type}`: its norm falls from {norms[peak]:.3g} "
        f"at step {times[peak]} to {norms[tail[-1]]:.3g} at step {times[tail[-1]]}."
    )
    details = [
        f"Each step back keeps about {rate:.2g} of it, so step {times[lost]} and those beyond "
        "teach the weights nothing.",
        "Use a gated cell (LSTM, GRU), orthogonal recurrent weights, or a shorter sequence.",
    ]
    return Finding("vanishing", op, headline, details, (*outer, times[lost]))


class _Route(NamedTuple):
    """The gradient's strongest way from the loss to a variable, as changes in log norm."""

    size: float
    total: float = 0
    drops: tuple[float, ...] = (0, 0)
    rises: tuple[float, ...] = (0, 0)
    length: int = 0

    def to(self, size: float) -> _Route:
        change = math.log(size / self.size)
        drops, rises = sorted((*self.drops, change))[:2], sorted((*self.rises, change))[1:]
        return _Route(size, self.total + change, tuple(drops), tuple(rises), self.length + 1)

    @property
    def gradual(self) -> float:
        """The change that is left without the largest jumps, such as a loss's scale."""
        return self.total - sum(self.drops) - sum(self.rises)


def through_depth(study: Study, records: Records) -> Iterator[Finding]:
    routes: dict[Variable, _Route] = {study.loss: _Route(1.0)}
    strongest: dict[Variable, _Route] = {}
    crossed: dict[bool, Operator] = {}
    for op in reversed(study.program.blocks[0].ops):
        for v in op.outputs:
            if v in strongest and 0 < (size := norm(records[study.gradients[v]][()])) < math.inf:
                route = routes[v] = strongest[v].to(size)
                if abs(route.gradual) > math.log(CHANGE_IN_DEPTH):
                    crossed.setdefault(route.gradual > 0, op)
        if arriving := [routes[v] for v in op.outputs if v in routes]:
            best = max(arriving)
            for v in op.inputs:
                if v in study.gradients and v in study.path:
                    strongest[v] = max(strongest.get(v, best), best)
    for grows, op in crossed.items():
        beyond = [
            v for v, route in routes.items() if (route.gradual > 0) == grows and route.gradual
        ]
        farthest = max(beyond, key=lambda v: abs(routes[v].gradual))
        route, verb = routes[farthest], "explodes" if grows else "vanishes"
        hit = [
            v
            for v in study.wanted
            if v in strongest and abs(strongest[v].gradual) > math.log(CHANGE_IN_DEPTH)
        ]
        steps = unrolled_steps(op)
        way = "time" if steps else "depth"
        headline = (
            f"The gradient {verb} through {way}: over {count(route.length, 'op')} its norm "
            "goes from 1 "
            f"to {route.size:.3g}, at `{farthest.name}`."
        )
        details = [
            f"By this `{op.type}`{at_step(steps)} it has changed {CHANGE_IN_DEPTH:,.0f}-fold."
        ]
        details += [f"That affects {names(hit)}."] * bool(hit)
        details += ["Check the weights' scale, and try normalisation or residual connections."]
        variables = [study.original(v) for v in hit]
        yield Finding(
            "exploding" if grows else "vanishing",
            study.users_op(op),
            headline,
            details,
            (),
            variables,
        )


def dead_units(study: Study, records: Records) -> Iterator[tuple[list[Operator], Finding]]:
    """Each finding comes with its op, or with the op's copy in each round of a Python loop."""
    groups: dict[Hashable, list[Operator]] = {}
    for op in study.ops:
        is_flat_somewhere = meaning(op) in _RECTIFYING or meaning(op) in _SQUASHING
        if is_flat_somewhere and op.inputs[0] in study.path and op.outputs[0] in study.gradients:
            groups.setdefault(across_steps(op), []).append(op)
    for group in groups.values():
        op, found = group[0], None
        executions = [(each, *run) for each in group for run in records[each.outputs[0]].items()]
        outputs = [output for _, _, output in executions]
        if not outputs or not (y := outputs[0] if len(outputs) == 1 else np.array(outputs)).size:
            continue
        if meaning(op) in _SQUASHING:
            found = _saturated(study, op, y)
        elif 2 * np.count_nonzero(y) <= y.size or meaning(op) != "relu":
            x = np.array([value_at(records, each.inputs[0], at) for each, at, _ in executions])
            found = _dead(op, x, y.reshape(x.shape))
        if found:
            yield group, Finding("dead_units", study.users_op(op), *found)


def _saturated(study: Study, op: Operator, y: Array) -> tuple[str, list[str]] | None:
    distance = np.abs(2 * y - 1) if meaning(op) == "sigmoid" else np.abs(y)
    share = np.count_nonzero(distance > 0.995) / y.size
    # A classifier that is sure of its answers is healthy.
    scores = any(meaning(user) in _SCORING for user in study.users.get(op.outputs[0], ()))
    if share < 0.9 or scores or (y.size < 8 and distance.min() < 0.99999):
        return None
    headline = (
        f"`{op.type}` is saturated in {share:.0%} of its elements, where its slope is nearly 0."
    )
    return headline, [
        "Its inputs are too large: normalise the data, or start with smaller weights."
    ]


def _dead(op: Operator, x: Array, y: Array) -> tuple[str, list[str]] | None:
    """`x` and `y` have a leading axis of executions. Units are channels, or the last axis."""
    flat = y != x if meaning(op) != "hard_sigmoid" else (y == 0) | (y == 1)
    flat |= x == 0 if meaning(op) == "relu" else False
    axis = 2 if x.ndim == 5 else x.ndim - 1
    others = tuple(i for i in range(x.ndim) if i != axis)
    dead, samples = flat.all(axis=others), x.size // x.shape[axis]
    # Any one batch leaves some units off by chance. Far from their threshold, they stay off.
    far = dead & (np.abs(x - y).min(axis=others) > 3 * x.std(axis=others))
    if not dead.all() and (samples < 8 or (dead.mean() < 0.9 and far.mean() < 0.5)):
        return None
    share = "every unit" if dead.all() else f"{dead.sum()} of its {dead.size} units"
    headline = f"`{op.type}` is dead in {share}: no input of this feed gets a gradient through."
    details = [
        f"Its inputs are from {x.min():.4g} to {x.max():.4g}.",
        "Lower the learning rate, start the bias higher, or use fl.leaky_relu. An output "
        "layer needs no relu.",
    ]
    return headline, details
