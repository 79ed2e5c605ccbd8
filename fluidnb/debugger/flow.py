"""Gradients that vanish or explode through time or depth."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fluidnb.control_flow import Loop, LoopDef
from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.noise import norm
from fluidnb.debugger.report import Finding, at_step, count, names
from fluidnb.debugger.study import Records, Steps, Study, value_at
from fluidnb.debugger.unrolled import unrolled_steps
from fluidnb.program import Block, Operator, Variable

# A step whose gradient is this much below the peak is lost when float32 adds them up.
VANISHED_IN_TIME = 1e-8
VANISHED_WITH_GATES = 1e-12  # fresh gates are half shut, and training opens them
EXPLODED_IN_TIME = 1e3  # times the gradient that enters the loop
CHANGE_IN_DEPTH = 1e4  # either way, not counting the two largest single drops and rises


def through_time(study: Study, records: Records) -> Iterator[Finding]:
    for op in study.ops:
        if op.role != "forward" or not isinstance(op.definition, LoopDef):
            continue
        loop = Loop(op)
        gated = sum(meaning(inner) == "sigmoid" for inner in loop.step.ops) > 1
        squares: dict[tuple[int, ...], dict[int, float]] = {}  # by outer steps, last step first
        for state in (s for s in loop.states if s in study.gradients):
            for (*outer, t), gradient in records[study.gradients[state]].items():
                if loop.is_forward_with_lengths:  # a short row's gradient sets out afresh
                    gradient = gradient[
                        value_at(records, loop.sequences[-1], tuple(outer)).sum(0).argmax()
                    ]
                sizes = squares.setdefault(tuple(outer), {})
                sizes[t] = math.hypot(sizes.get(t, 0), norm(gradient))
        for outer_steps, sizes in squares.items():
            entering = [
                records[study.gradients[v]].get(outer_steps)
                for v in op.outputs
                if v in study.gradients
            ]
            given = max((norm(g) for g in entering if g is not None), default=0)
            if finding := _in_loop(study.users_op(op), outer_steps, sizes, given, gated):
                yield finding
                break


def _in_loop(
    op: Operator, outer: tuple[int, ...], sizes: dict[int, float], given: float, gated: bool
) -> Finding | None:
    times, norms = list(sizes), np.array(list(sizes.values()))
    if len(times) < 4 or not np.isfinite(norms).all():
        return None
    peak = int(norms.argmax())
    growth = max(EXPLODED_IN_TIME, 10 * len(times))  # a running sum's grows with its length
    if given and norms[peak] > growth * given and peak >= 3:
        first = times[int((norms > growth * given).argmax())]
        headline = (
            f"The gradient explodes through time in `{op.type}`: it enters with norm {given:.3g} "
            f"and reaches {norms[peak]:.3g} at step {times[peak]}."
        )
        details = [
            f"It has grown {growth:,.0f}-fold by step {first}.",
            "Scale the recurrent weights down, or clip with the optimizer's `clip_norm`.",
        ]
        return Finding("exploding", op, headline, details, (*outer, first))
    # Exact zeros come from padding or a reset, not from decay; a later revival is no vanishing.
    tail = peak + np.flatnonzero(norms[peak:] > 0)
    floor = (VANISHED_WITH_GATES if gated else VANISHED_IN_TIME) * norms[peak]
    if tail.size < 4 or norms[tail[-1]] >= floor:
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
        "Start the bias of the gate that keeps the state higher, at 1 to 3."
        if gated
        else "Use a gated cell (LSTM, GRU), orthogonal recurrent weights, or a shorter sequence.",
    ]
    return Finding("vanishing", op, headline, details, (*outer, times[lost]))


class _Route(NamedTuple):
    """The gradient's strongest way from the loss to a variable, as changes in log norm."""

    size: float
    start: float
    total: float = 0
    drops: tuple[float, ...] = (0, 0)
    rises: tuple[float, ...] = (0, 0)
    length: int = 0

    def to(self, size: float) -> _Route:
        change = math.log(size / self.size)
        drops, rises = sorted((*self.drops, change))[:2], sorted((*self.rises, change))[1:]
        return _Route(
            size, self.start, self.total + change, tuple(drops), tuple(rises), self.length + 1
        )

    @property
    def gradual(self) -> float:
        """The change that is left without the largest jumps, such as a loss's scale."""
        return self.total - sum(self.drops) - sum(self.rises)


def through_depth(study: Study, records: Records) -> Iterator[Finding]:
    """In the program, and in each step or branch at its last execution."""
    yield from _in_block(study, records, study.loss.block, {study.loss: _Route(1.0, 1.0)}, ())
    for block in (b for op in study.ops if op.role == "forward" for b in op.blocks):
        results = [v for v in block.outputs if v.block is block and v in study.gradients]
        if results and (ran := records[results[0]]):
            steps = next(reversed(ran))
            sizes = {v: norm(records[study.gradients[v]].get(steps, np.zeros(1))) for v in results}
            starts = {v: _Route(size, size) for v, size in sizes.items() if 0 < size < math.inf}
            yield from _in_block(study, records, block, starts, steps)


def _crossings(block: Block, routes: dict[Variable, _Route]) -> dict[bool, Operator]:
    """The op nearest the loss by which the gradient has grown (True), or shrunk, past the limit."""
    limit, crossed = math.log(CHANGE_IN_DEPTH), {}
    healthy: set[Variable] = set()  # it, or something that it comes from, gets a good gradient
    for op in block.ops:
        # A weak side branch, such as a fresh attention's queries, leaves the trunk as it is.
        is_branch = not healthy.isdisjoint(op.inputs)
        for v in (v for v in op.outputs if v in routes):
            change = routes[v].gradual
            if is_branch or change > -limit / 2:
                healthy.add(v)
            if change > limit or change < -limit * (1 + is_branch):
                crossed[change > 0] = op
    return crossed


def _in_block(
    study: Study, records: Records, block: Block, routes: dict[Variable, _Route], at: Steps
) -> Iterator[Finding]:
    strongest: dict[Variable, _Route] = {}
    for op in reversed(block.ops):
        for v in op.outputs:
            if v in strongest and 0 < (size := norm(records[study.gradients[v]][at])) < math.inf:
                routes[v] = strongest[v].to(size)
        if arriving := [routes[v] for v in op.outputs if v in routes]:
            best = max(arriving)
            for v in op.inputs:
                if v in study.gradients and v in study.path:
                    strongest[v] = max(strongest.get(v, best), best)
    for grows, op in _crossings(block, routes).items():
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
            f"The gradient {verb} through {way}: over {count(route.length, 'op')} its norm goes "
            f"from {route.start:.3g} to {route.size:.3g}, at `{farthest.name}`."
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
            at,
            variables,
        )
