"""Where a NaN or an Inf that spoils a result was first made.

The search goes backwards from the result, along non-finite elements only. One that does no harm,
such as a -inf mask or NaN padding, is never met.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fluidnb.control_flow import Loop, LoopDef
from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.study import Records, Steps, Study
from fluidnb.program import Array, Operator, Variable


class Spot(NamedTuple):
    """Some non-finite elements of a variable at one step."""

    variable: Variable
    steps: Steps
    mask: Array
    next: Spot | None  # what they go on to spoil
    row: int | None = None  # until the spot is visited, `mask` may cover this row only

    def following(self) -> Iterator[Spot]:
        spot = self.next
        while spot is not None:
            yield spot
            spot = spot.next


class Search:
    def __init__(self, study: Study, records: Records) -> None:
        self.study, self.records = study, records

    def value(self, variable: Variable, steps: Steps) -> Any:
        if variable.kind == "constant":
            return variable.value
        return self.records[variable].get(steps[: self.study.depth(variable)])

    def origins(self, results: list[Variable]) -> Iterator[Spot]:
        """Values are visited once each, latest first, so each keeps its earliest way onward."""
        arrived: dict[tuple[int, Steps], Spot] = {}
        queue: list[tuple[list[int], tuple[int, Steps]]] = []
        found = [Spot(v, (), _worst(self.value(v, ())), None) for v in results]
        while found or queue:
            for spot in found:
                steps = spot.steps[: self.study.depth(spot.variable)]
                if (key := (id(spot.variable), steps)) not in arrived:
                    moment = self.study.moment(spot.variable, steps)
                    heapq.heappush(queue, ([-part for part in moment], key))
                arrived[key] = spot._replace(steps=steps)
            if not queue:
                return
            spot = self._whole(arrived[heapq.heappop(queue)[1]])
            op = spot.variable.op
            if spot.variable.kind == "input" or (op and op.blocks):
                found = [*self._across_blocks(spot)]
                continue
            found, fresh = self._causes(op, spot) if op else ([], spot.mask)
            if fresh.any():
                yield self._past_mask(spot._replace(mask=fresh))

    def _whole(self, spot: Spot) -> Spot:
        if spot.row is None:
            return spot
        mask = np.zeros(np.shape(self.value(spot.variable, spot.steps)), bool)
        mask[spot.row] = spot.mask
        return spot._replace(mask=mask, row=None)

    def _has_nan(self, spot: Spot) -> bool:
        return bool((np.isnan(self.value(spot.variable, spot.steps)) & spot.mask).any())

    def _past_mask(self, spot: Spot) -> Spot:
        """A mask's infinity is put there on purpose: blame the op that turns it into NaN."""
        op, is_constant = spot.variable.op, spot.variable.kind == "constant"
        fills = op and any(isinstance(a, float) and math.isinf(a) for a in op.attrs.values())
        if (is_constant or fills or (op and not op.inputs)) and not self._has_nan(spot):
            for later in filter(self._has_nan, spot.following()):
                return later
        return spot.next if is_constant and spot.next else spot

    def _causes(self, op: Operator, spot: Spot) -> tuple[list[Spot], Array]:
        """The non-finite inputs behind a spot, and its elements that have none."""
        floats = [(v, self.value(v, spot.steps)) for v in op.inputs if v.is_float]
        if self.study.is_elementwise(op) or op.type in ("skip_padding", "mask_rows"):
            among = [spot.mask] * len(floats)
            if meaning(op) == "where":
                chosen = self.value(op.inputs[0], spot.steps)
                among = [spot.mask & chosen, spot.mask & ~chosen]
        else:
            bad = [(v, mask) for v, x in floats if (mask := np.isnan(x)).any()]
            bad = bad or [(v, mask) for v, x in floats if (mask := np.isinf(x)).any()]
            return [Spot(v, spot.steps, mask, spot) for v, mask in bad], spot.mask & (not bad)
        masks = [mask & np.isnan(x) for mask, (_, x) in zip(among, floats, strict=True)]
        fresh = _without(spot.mask, masks)
        if fresh.any():  # beside a NaN an infinity is no cause: the result would be NaN anyway
            for place, (_, x) in enumerate(floats):
                masks[place] = masks[place] | (among[place] & fresh & np.isinf(x))
            fresh = _without(fresh, masks)
        causes = [
            Spot(v, spot.steps, _reduced(mask, np.shape(x)), spot)
            for mask, (v, x) in zip(masks, floats, strict=True)
            if mask.any()
        ]
        return causes, fresh

    def _across_blocks(self, spot: Spot) -> Iterator[Spot]:
        variable, steps, mask = spot[:3]
        op = variable.op or variable.block.owner
        assert op is not None
        if variable.kind == "input" and variable.origin is not None:
            yield Spot(variable.origin, steps, mask, spot)
        elif not isinstance(op.definition, LoopDef):
            taken = op.blocks[not self.value(op.inputs[0], steps)]
            yield Spot(taken.outputs[variable.place_in(op.outputs)], steps, mask, spot)
        elif variable.kind == "input":
            loop, place = Loop(op), variable.place_in(variable.block.inputs)
            if place < len(loop.states):
                before = steps[-1] + (1 if loop.reverse else -1)
                yield self._state_after(loop, place, (*steps[:-1], before), spot)
            else:
                yield Spot(op.inputs[place], steps, mask, spot, row=steps[-1])
        elif (place := variable.place_in(op.outputs)) < op.attrs["states"]:
            ran = reversed(self.records[op.blocks[-1].inputs[place]])
            last = next((at for at in ran if at[:-1] == steps), (*steps, -1))
            yield self._state_after(Loop(op), place, last, spot)
        else:
            for t in np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1)):
                yield Spot(op.blocks[-1].outputs[place], (*steps, int(t)), mask[t], spot)

    def _state_after(self, loop: Loop, place: int, steps: Steps, spot: Spot) -> Spot:
        """A state as these steps left it; the initial one if they did not run."""
        ran = steps in self.records[loop.states[place]]
        return Spot((loop.next_states if ran else loop.initial)[place], steps, spot.mask, spot)


def _worst(value: Any) -> Array:
    """The NaNs if there are any, else the infinities."""
    nans = np.isnan(value)
    return np.asarray(nans if nans.any() else np.isinf(value))


def _without(mask: Array, others: list[Array]) -> Array:
    for other in others:
        mask = mask & ~other
    return mask


def _reduced(mask: Array, shape: tuple[int, ...]) -> Array:
    """A mask over a broadcast result, as one over the operand."""
    if mask.shape == shape:
        return mask
    padded = (1,) * (mask.ndim - len(shape)) + shape
    axes = tuple(i for i, size in enumerate(padded) if size != mask.shape[i])
    return np.asarray(mask.any(axis=axes)).reshape(shape)
