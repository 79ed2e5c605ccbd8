"""Where a NaN or an Inf that spoils the loss or a gradient was first made.

The search goes backwards from the spoilt result, along non-finite elements only. One that does
no harm, such as a -inf mask or NaN padding, is never met.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fluidnb.control_flow import Loop, LoopDef
from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.report import Finding, at_step, names, show_position
from fluidnb.debugger.structure import is_elementwise
from fluidnb.debugger.study import Records, Run, Steps, loops_around
from fluidnb.debugger.unrolled import across_steps, unrolled_steps
from fluidnb.program import Array, Operator, Variable

_MOST_ORIGINS = 3

_REMEDIES = {
    "log": "Its input is 0 or negative. Add a small epsilon or clip it; use fl.log1p near 1.",
    "sqrt": "Its input is negative, or is 0, where the slope is infinite. Add a small epsilon "
    "inside, or use fl.norm, whose gradient at 0 is 0.",
    "exp": "It overflowed. Use fl.softplus, fl.sigmoid, fl.softmax or fl.logsumexp, which are "
    "stable, or subtract the largest input first.",
    "divide": "The divisor is 0 or tiny. Add a small epsilon to it.",
    "arccos": "Its input is outside (-1, 1). Clip it to just inside that range.",
    "power": "The base is negative with a fractional exponent, or 0, or the result overflowed.",
    "softmax": "Every score in a row is -inf. Use fl.masked_softmax, which gives zeros there.",
    "cross_entropy": "A probability underflowed to 0. Use fl.softmax_cross_entropy on the logits.",
}
_ALIKE = {
    **dict.fromkeys(("log1p", "log2", "log10"), "log"),
    **dict.fromkeys(("expm1", "sinh", "cosh"), "exp"),
    **{"rsqrt": "sqrt", "reciprocal": "divide", "arcsin": "arccos", "pow": "power"},
    "log_softmax": "softmax",
}


class _Spot(NamedTuple):
    """Some non-finite elements of a variable at one step."""

    variable: Variable
    steps: Steps
    mask: Array
    next: _Spot | None  # what they go on to spoil
    when: Steps = ()  # the step of the first loop that they reach, a Python one included


def non_finite_findings(run: Run, records: Records) -> Iterator[Finding]:
    study = run.study
    results = {study.loss: study.loss} | {
        v: study.gradients[v] for v in study.wanted if v in study.gradients
    }
    spoilt = {v: held for v, held in results.items() if not np.isfinite(records[held][()]).all()}
    if not spoilt:
        return
    blocks = study.program.blocks
    generated = [v for b in blocks for v in (*b.inputs, *(o for op in b.ops for o in op.outputs))]
    search = _Search(run, run.record(run.available([*study.variables, *generated])))

    def moment(spot: _Spot) -> tuple[int, ...]:
        first = next((s for s in (spot, *_following(spot)) if s.variable.op), spot)
        return (*study.moment(first.variable, first.steps), *spot.when)

    origins = sorted(search.origins([*spoilt.values()]), key=moment)
    firsts: dict[object, _Spot] = {}
    for spot in origins:
        op = spot.variable.op
        firsts.setdefault(across_steps(study.users_op(op)) if op else spot.variable, spot)
    for spot in [*firsts.values()][:_MOST_ORIGINS]:
        yield search.describe(spot, [*spoilt])


class _Search:
    def __init__(self, run: Run, records: Records) -> None:
        self.study, self.records = run.study, records

    def _value(self, variable: Variable, steps: Steps) -> Any:
        if variable.kind == "constant":
            return variable.value
        values = self.records.get(variable, {})
        return values.get(steps[: len(next(iter(values), ()))])

    def _spot(self, variable: Variable, steps: Steps, mask: Array, after: _Spot | None) -> _Spot:
        depth = self.study.memo(("depth", id(variable)), lambda: len(loops_around(variable)))
        when = (*unrolled_steps(variable.op), *steps[:depth]) or (after.when if after else ())
        return _Spot(variable, steps[:depth], mask, after, when)

    def origins(self, results: list[Variable]) -> Iterator[_Spot]:
        todo = [_Spot(v, (), _worst(self._value(v, ())), None) for v in reversed(results)]
        seen: dict[tuple[int, Steps], Steps] = {}
        while todo:
            spot = todo.pop()
            variable, op, key = spot.variable, spot.variable.op, (id(spot.variable), spot.steps)
            # What is computed before a loop is followed again if an earlier step leads to it.
            is_earlier = key in seen and () < spot.when < seen[key] and not (op and op.blocks)
            if key in seen and variable.kind != "data" and not is_earlier:
                continue
            seen[key] = spot.when
            if variable.kind == "input" or (op and op.blocks):
                todo += self._across_blocks(spot)
            elif op is None or not op.inputs:
                yield self._first_use(spot)
            else:
                causes, fresh = self._causes(op, spot)
                todo += causes
                if fresh.any():
                    yield spot._replace(mask=fresh)

    def _first_use(self, spot: _Spot) -> _Spot:
        """A mask's infinity is put there on purpose: blame the op that turns it into NaN."""
        if not np.isnan(self._value(spot.variable, spot.steps)[spot.mask]).any():
            later = spot.next
            while (
                later and not np.isnan(self._value(later.variable, later.steps)[later.mask]).any()
            ):
                later = later.next
            if later and spot.variable.kind not in ("data", "parameter", "state"):
                return later
        return spot.next if spot.variable.kind == "constant" and spot.next else spot

    def _causes(self, op: Operator, spot: _Spot) -> tuple[list[_Spot], Array]:
        """The non-finite inputs behind a spot, and its elements that have none."""
        values = [self._value(v, spot.steps) for v in op.inputs]
        pairs = [(v, x) for v, x in zip(op.inputs, values, strict=True) if v.is_float]
        if not self.study.memo(("elementwise", op), lambda: is_elementwise(op)):
            has_nan = [(v, x) for v, x in pairs if np.isnan(x).any()]
            bad = has_nan or [(v, x) for v, x in pairs if np.isinf(x).any()]
            if op.type in ("skip_padding", "mask_rows"):  # these keep their rows in place
                bad = [
                    (v, np.where(spot.mask, x, 0)) for v, x in bad if np.shape(x) == spot.mask.shape
                ]
                bad = [(v, x) for v, x in bad if not np.isfinite(x).all()]
            return [self._spot(v, spot.steps, _worst(x), spot) for v, x in bad], spot.mask & (
                not bad
            )
        chosen = [values[0], ~values[0]] if meaning(op) == "where" else [True] * len(pairs)
        masks = [
            spot.mask & picked & ~np.isfinite(x)
            for (_, x), picked in zip(pairs, chosen, strict=True)
        ]
        # Beside a NaN an infinity is no cause: the result would be NaN without it.
        any_nan = np.any(
            [mask & np.isnan(x) for mask, (_, x) in zip(masks, pairs, strict=True)], axis=0
        )
        masks = [mask & (np.isnan(x) | ~any_nan) for mask, (_, x) in zip(masks, pairs, strict=True)]
        causes = [
            self._spot(v, spot.steps, _reduced(mask, np.shape(x)), spot)
            for mask, (v, x) in zip(masks, pairs, strict=True)
            if mask.any()
        ]
        return causes, spot.mask & ~np.any(masks, axis=0)

    def _across_blocks(self, spot: _Spot) -> Iterator[_Spot]:
        variable, steps, mask = spot[:3]
        op = variable.op or variable.block.owner
        assert op is not None
        if variable.kind == "input" and variable.origin is not None:
            yield self._spot(variable.origin, steps, mask, spot)
        elif not isinstance(op.definition, LoopDef):
            for branch in op.blocks:
                result = branch.outputs[op.outputs.index(variable)]
                taken = bool(self._value(op.inputs[0], steps)) == (branch is op.blocks[0])
                yield from [self._spot(result, steps, mask, spot)] * taken
        elif variable.kind == "input":
            yield self._into_step(Loop(op), spot)
        elif (place := op.outputs.index(variable)) < op.attrs["states"]:
            yield self._state_after(Loop(op), place, steps, None, spot)
        else:
            result = op.blocks[-1].outputs[place]
            for t in np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1)):
                yield self._spot(result, (*steps, int(t)), mask[t], spot)

    def _into_step(self, loop: Loop, spot: _Spot) -> _Spot:
        *outer, t = spot.steps
        place = [id(v) for v in spot.variable.block.inputs].index(id(spot.variable))
        if place < len(loop.states):
            return self._state_after(
                loop, place, tuple(outer), t + (1 if loop.reverse else -1), spot
            )
        sequence = loop.op.inputs[place]
        mask = np.zeros(np.shape(self._value(sequence, spot.steps)), bool)
        mask[t] = spot.mask
        return self._spot(sequence, spot.steps, mask, spot)

    def _state_after(
        self, loop: Loop, place: int, outer: Steps, t: int | None, spot: _Spot
    ) -> _Spot:
        """A state as step t or the last step left it; the initial one if that did not run."""
        ran = self.records[loop.states[place]]
        if t is None:
            t = next((steps[-1] for steps in reversed(ran) if steps[:-1] == outer), -1)
        if (*outer, t) in ran:
            return self._spot(loop.next_states[place], (*outer, t), spot.mask, spot)
        return self._spot(loop.initial[place], outer, spot.mask, spot)

    def describe(self, spot: _Spot, spoilt: list[Variable]) -> Finding:
        study, variable = self.study, spot.variable
        position = tuple(map(int, np.argwhere(self._real_rows(spot))[0]))
        number = self._value(variable, spot.steps)[position]
        what = "NaN" if np.isnan(number) else f"{'-' * int(number < 0)}Inf"
        element = f" in element {show_position(position)}" if position else ""
        chain = [*_following(spot)]
        passed = [s for s in chain if s.variable.op and not s.variable.op.blocks]
        path = [*dict.fromkeys(study.users_op(s.variable.op) for s in passed if s.variable.op)]
        types = [*dict.fromkeys(s.variable.op for s in passed)]
        words = [op.type for op in {across_steps(op): op for op in types if op}.values()]
        words = words if len(words) <= 9 else [*words[:5], "…", *words[-3:]]
        gradients = [v for v in spoilt if v is not study.loss]
        results = ["the loss"] * (len(gradients) < len(spoilt))
        results += [f"the gradient of {names(gradients)}"] * bool(gradients)
        spread = f"It spoils {' and '.join(results)}" + (
            f", by way of {' → '.join(words)}." if words else "."
        )
        variables = [study.original(v) for v in gradients]
        if (op := variable.op) is None:
            given = "The feed for" if variable.kind == "data" else f"The {variable.kind}"
            headline = f"{given} `{variable.name}` holds {what}{element}."
            remedy = "Clean the data, or pass `lengths` if this is padding."
            if variable.kind != "data":
                remedy = (
                    "An earlier update spoilt it. Start again with a lower learning rate, or "
                    "clip the gradients."
                )
            # What a loop reads may have been transposed or projected before the loop.
            looped = [s for s in passed if s.steps or unrolled_steps(s.variable.op)]
            first = next(iter(looped if variable.kind == "data" and looped else passed), None)
            return Finding(
                "non_finite",
                first and first.variable.op and study.users_op(first.variable.op),
                headline,
                [spread, remedy],
                first.steps if first else (),
                variables,
                path=path,
            )
        culprit = study.users_op(op)
        maker = f"The gradient of `{culprit.type}`" if op.role == "backward" else f"`{op.type}`"
        headline = (
            f"{maker} makes {what}{at_step((*unrolled_steps(culprit), *spot.steps))}{element}."
        )
        details = [self._operands(op, spot, position), spread, self._remedy(op, culprit, chain)]
        rule = op.body.source if op.body else None
        return Finding(
            "non_finite", culprit, headline, details, spot.steps, variables, rule=rule, path=path
        )

    def _real_rows(self, spot: _Spot) -> Array:
        """A spot's mask without the rows of padding, which only mirror a real row."""
        mask, block = spot.mask, spot.variable.block
        step = block.forward or block
        if step.owner and step.owner.attrs.get("limited") and step.owner.role == "forward":
            active = self._value(Loop(step.owner).slices[-1], spot.steps)
            if mask.shape[:1] == active.shape and mask[active].any():
                return np.asarray(mask & active.reshape(-1, *[1] * (mask.ndim - 1)))
        return mask

    def _operands(self, op: Operator, spot: _Spot, position: tuple[int, ...]) -> str:
        labels = (
            [v.name for v in op.body.block.inputs] if op.body else op.definition.current.input_names
        )
        parts = []
        for i, variable in enumerate(op.inputs[:6]):
            x = np.asarray(self._value(variable, spot.steps))
            label = labels[i] if i < len(labels) else variable.name
            if is_elementwise(op):
                parts.append(
                    f"{label} = {float(np.broadcast_to(x, spot.mask.shape)[position]):.6g}"
                )
            elif x.size:
                parts.append(f"{label} from {float(x.min()):.4g} to {float(x.max()):.4g}")
        return f"Its operands: {', '.join(parts) or 'none'}."

    def _remedy(self, op: Operator, culprit: Operator, chain: list[_Spot]) -> str:
        kind = _ALIKE.get(meaning(culprit), meaning(culprit))
        feeder = culprit.inputs[0].op if culprit.inputs else None
        while feeder and meaning(feeder) in ("gather", "slice", "reshape", "take_along_axis"):
            feeder = feeder.inputs[0].op
        remedy = _REMEDIES.get(
            kind, "Check its operands' range. If they grew huge, scale or clip them earlier."
        )
        if kind == "log" and feeder and meaning(feeder) in ("softmax", "sigmoid"):
            stable = "fl.log_softmax" if feeder.type == "softmax" else "fl.logsigmoid"
            remedy = (
                f"The {feeder.type} before it underflowed to 0. Use {stable} in place of the two."
            )
        hidden = any(
            user.type == "where" for v in op.outputs for user in self.study.users.get(v, ())
        )
        if hidden and op.role == "forward" and chain and chain[-1].variable is not self.study.loss:
            remedy += (
                " `where` hides this in the forward pass, but not in the backward: guard the "
                "input with `where` too."
            )
        return remedy


def _following(spot: _Spot) -> Iterator[_Spot]:
    while spot.next is not None:
        spot = spot.next
        yield spot


def _worst(value: Any) -> Array:
    """The NaNs if there are any, else the infinities."""
    nans = np.isnan(value)
    return np.asarray(nans if nans.any() else np.isinf(value))


def _reduced(mask: Array, shape: tuple[int, ...]) -> Array:
    """A mask over a broadcast result, as one over the operand."""
    padded = (1,) * (mask.ndim - len(shape)) + shape
    axes = tuple(i for i, size in enumerate(padded) if size != mask.shape[i])
    return np.asarray(mask.any(axis=axes)).reshape(shape)
