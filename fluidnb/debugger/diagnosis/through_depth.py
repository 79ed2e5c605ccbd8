"""Gradients that vanish or explode through depth, along their strongest way from the loss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fluidnb.debugger.noise import norm
from fluidnb.debugger.report import Finding, Kind, at_step, count, names
from fluidnb.debugger.study import Records, Steps, Study
from fluidnb.debugger.unrolled import unrolled_steps
from fluidnb.program import Block, Variable

CHANGE_IN_DEPTH = 1e4  # either way, not counting the two largest single jumps
FALL_IN_BRANCH = 1e8  # beside a healthy trunk, as a fresh attention's queries are
_TRUNK = 100  # how much stronger the gradient of what a side branch starts from is


class Flow:
    """The gradient's norm at each variable of a block, in the block's last execution."""

    def __init__(self, study: Study, records: Records, block: Block, results: list[Variable]):
        self.study, self.block = study, block
        self.steps: Steps = next(reversed(records[results[0]]))
        self.sizes: dict[Variable, float] = {}  # nearest the loss first; none is 0
        self.givers: dict[Variable, Variable] = {}  # the use from which most of it comes
        sizes, givers, gradients = self.sizes, self.givers, study.gradients
        reached = set(results)
        for op in reversed(block.ops):
            for v in op.outputs:
                if v in givers or v in reached:
                    size = norm(records[gradients[v]].get(self.steps, np.zeros(1)))
                    if 0 < size < math.inf:
                        sizes[v] = size
                        for x in op.inputs:
                            is_stronger = x not in givers or sizes[givers[x]] < size
                            if is_stronger and x in study.path and x in gradients:
                                givers[x] = v


def flows_of(study: Study, records: Records) -> Iterator[Flow]:
    """For the program, and for each step or branch that ran."""
    if study.loss in study.gradients:
        yield Flow(study, records, study.loss.block, [study.loss])
    for block in (b for op in study.ops if op.role == "forward" for b in op.blocks):
        results = [v for v in block.outputs if v.block is block and v in study.gradients]
        if results and records[results[0]]:
            yield Flow(study, records, block, results)


class _Trend(NamedTuple):
    """How far the log norm has moved one way since it last turned."""

    start: Variable
    change: float = 0
    jumps: tuple[float, float] = (0, 0)  # the two largest, such as a loss's scale and mean
    length: int = 0

    @property
    def gradual(self) -> float:
        return self.change - sum(self.jumps)


def through_depth(flow: Flow) -> Iterator[Finding]:
    sizes = flow.sizes.values()
    if sizes and max(sizes) > CHANGE_IN_DEPTH * min(sizes):
        yield from (finding for grows in (True, False) if (finding := _one_way(flow, grows)))


def _trends(flow: Flow, sign: int) -> dict[Variable, _Trend]:
    trends: dict[Variable, _Trend] = {}
    for v, size in flow.sizes.items():
        trends[v] = _Trend(v)
        if (giver := flow.givers.get(v)) is not None:
            start, change, jumps, length = trends[giver]
            jump = sign * math.log(size / flow.sizes[giver])
            if change + jump > 0:
                _, second, first = sorted((*jumps, jump))
                trends[v] = _Trend(start, change + jump, (second, first), length + 1)
    return trends


def _side_branches(flow: Flow) -> set[Variable]:
    """What is computed from a value with a far stronger gradient, and what leads only to that."""
    strongest: dict[Variable, float] = {}
    for op in flow.block.ops:
        before = max((strongest.get(x, 0) for x in op.inputs), default=0)
        strongest |= {v: max(before, flow.sizes.get(v, 0)) for v in op.outputs}
    branches: set[Variable] = set()
    for v, size in flow.sizes.items():
        if strongest[v] > _TRUNK * size or flow.givers.get(v) in branches:
            branches.add(v)
    return branches


def _one_way(flow: Flow, grows: bool) -> Finding | None:
    study, trends = flow.study, _trends(flow, 1 if grows else -1)
    beyond = {v: CHANGE_IN_DEPTH for v in trends if trends[v].gradual > math.log(CHANGE_IN_DEPTH)}
    if beyond and not grows:
        branches = _side_branches(flow)
        # Forgetting is a recurrence's job, so a Python loop gets the wider limit too.
        beyond |= {v: FALL_IN_BRANCH for v in beyond if v in branches or unrolled_steps(v.op)}
        beyond = {v: limit for v, limit in beyond.items() if trends[v].gradual > math.log(limit)}
    if not beyond:
        return None
    first, farthest = next(iter(beyond)), max(beyond, key=lambda v: trends[v].gradual)
    assert first.op is not None
    trend, steps = trends[farthest], unrolled_steps(first.op)
    headline = (
        f"The gradient {'explodes' if grows else 'vanishes'} through "
        f"{'time' if steps else 'depth'}: over {count(trend.length, 'op')} its norm goes from "
        f"{flow.sizes[trend.start]:.3g} to {flow.sizes[farthest]:.3g}, at `{farthest.name}`."
    )
    hit = [study.original(v) for v in study.wanted if flow.givers.get(v) in beyond]
    details = [
        f"By this `{first.op.type}`{at_step(steps)} it has changed {beyond[first]:,.0f}-fold.",
        *[f"That affects {names(hit)}."] * bool(hit),
        "Check the weights' scale, and try normalisation or residual connections.",
    ]
    kind: Kind = "exploding" if grows else "vanishing"
    return Finding(kind, study.users_op(first.op), headline, details, flow.steps, hit)
