"""Gradients that vanish or explode through the steps of a loop."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.noise import norm
from fluidnb.debugger.report import Finding
from fluidnb.debugger.study import Records, Steps, Study, value_at
from fluidnb.program import Operator

# A step whose gradient is this much below the peak is lost when float32 adds them up.
VANISHED_IN_TIME = 1e-8
VANISHED_WITH_GATES = 1e-12  # fresh gates are half shut, and training opens them
EXPLODED_IN_TIME = 1e3  # times the gradient that enters the loop


def through_time(study: Study, records: Records) -> Iterator[Finding]:
    for loop in study.loops:
        op = loop.op
        gated = sum(meaning(inner) == "sigmoid" for inner in loop.step.ops) > 1
        squares: dict[Steps, dict[int, float]] = {}  # by outer steps, last step first
        rows: dict[Steps, int] = {}  # only the longest, as a short row's gradient sets out afresh
        for state in (s for s in loop.states if s in study.gradients):
            for steps, gradient in records[study.gradients[state]].items():
                outer, t = steps[:-1], steps[-1]
                if loop.is_forward_with_lengths:
                    if outer not in rows:
                        rows[outer] = value_at(records, loop.sequences[-1], outer).sum(0).argmax()
                    gradient = gradient[rows[outer]]
                sizes = squares.setdefault(outer, {})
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
    op: Operator, outer: Steps, sizes: dict[int, float], given: float, gated: bool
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
