"""A NaN or an Inf that spoils the loss or a gradient, in words: origin, route and remedy."""

from collections.abc import Collection, Iterator

import numpy as np

from fluidnb.debugger.diagnosis.origins import Search, Spot
from fluidnb.debugger.foreign import ForeignOpDef, meaning
from fluidnb.debugger.report import Finding, at_step, names, show_position
from fluidnb.debugger.structure import input_names, is_users
from fluidnb.debugger.study import Records, Run, Study, real_rows
from fluidnb.debugger.unrolled import across_steps, unrolled_steps
from fluidnb.program import Operator, Variable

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
    "multiply": "0 times Inf is NaN, and a product can overflow. To leave out masked elements, "
    "choose with `where` and do not multiply by 0.",
    "cross_entropy": "A probability underflowed to 0. Use fl.softmax_cross_entropy on the logits.",
}
_BAD_DATA = "Clean the data, or pass `lengths` if this is padding."
_BAD_PARAMETER = (
    "An earlier update spoilt it. Start again with a lower learning rate, or clip the gradients."
)
_ALIKE = {
    **dict.fromkeys(("log1p", "log2", "log10"), "log"),
    **dict.fromkeys(("expm1", "sinh", "cosh"), "exp"),
    **{"rsqrt": "sqrt", "reciprocal": "divide", "arcsin": "arccos", "pow": "power"},
    "log_softmax": "softmax",
}


def non_finite_findings(run: Run, records: Records) -> Iterator[Finding]:
    study = run.study
    results = {v: study.gradients[v] for v in study.wanted if v in study.gradients}
    results = {study.loss: study.loss} | results
    spoilt = {v: held for v, held in results.items() if not np.isfinite(records[held][()]).all()}
    if not spoilt:
        return
    needed = list(study.variables)
    if study.loss in spoilt:  # then the gradients only follow from it
        starts = [study.loss]
    else:
        starts = [*spoilt.values()]
        needed += [v for v in study.program.variables.values() if v.op or v.kind == "input"]
    needed = run.available(needed)
    search = Search(study, records if records.keys() >= set(needed) else run.record(needed))

    def moment(spot: Spot) -> tuple[int, ...]:
        first = spot if spot.variable.op else spot.next or spot
        return study.moment(first.variable, first.steps)

    firsts: dict[object, Spot] = {}
    for spot in sorted(search.origins(starts), key=moment):
        op = spot.variable.op and study.users_op(spot.variable.op)
        # One call in the user's code is one cause, however many layers or steps repeat it.
        firsts.setdefault((op.type, op.source) if op else spot.variable, spot)
    for spot in [*firsts.values()][:_MOST_ORIGINS]:
        yield _describe(search, spot, spoilt)


def _describe(search: Search, spot: Spot, spoilt: Collection[Variable]) -> Finding:
    study, variable = search.study, spot.variable
    real = spot.mask & real_rows(variable, spot.steps, search.value)
    position = tuple(map(int, np.argwhere(real if real.any() else spot.mask)[0]))
    number = search.value(variable, spot.steps)[position]
    what = "NaN" if np.isnan(number) else "Inf" if number > 0 else "-Inf"
    element = f" in element {show_position(position)}" if position else ""
    passed = [(op, s.steps) for s in spot.following() if (op := s.variable.op) and not op.blocks]
    spread = _spread(study, spoilt, [op for op, _ in passed])
    if variable.op is not None:
        op, steps = variable.op, spot.steps
        culprit = study.users_op(op)
        maker = f"The gradient of `{culprit.type}`" if op.role == "backward" else f"`{op.type}`"
        headline = f"{maker} makes {what}{at_step((*unrolled_steps(culprit), *steps))}{element}."
        details = [_operands(search, op, spot, position), spread, _remedy(study, op)]
        if variable.dtype == np.float16 and not np.isnan(number):
            details.append("float16 ends at 65,504: compute this part in float32.")
        if study.loss not in spoilt and _is_chosen_from(study, op.forward or op):
            details.append(
                "`where` hides this in the forward pass, but not in the backward: guard the input "
                "with `where` too."
            )
    else:
        is_data = variable.kind == "data"
        given = "The feed for" if is_data else f"The {variable.kind}"
        headline = f"{given} `{variable.name}` holds {what}{element}."
        details = [spread, _BAD_DATA if is_data else _BAD_PARAMETER]
        # What a loop reads may have been transposed or projected before the loop.
        looped = [(op, steps) for op, steps in passed if is_data and (steps or unrolled_steps(op))]
        op, steps = (*looped, *passed, (None, ()))[0]
    return Finding(
        "non_finite",
        op and study.users_op(op),
        headline,
        details,
        steps,
        [study.original(v) for v in spoilt if v is not study.loss],
        rule=op.body.source if op and op is variable.op and op.body else None,
        backward=variable.op is not None and variable.op.role == "backward",
        path=[*dict.fromkeys(study.users_op(op) for op, _ in passed)],
    )


def _spread(study: Study, spoilt: Collection[Variable], route: list[Operator]) -> str:
    types = [op.type for op in {across_steps(op): op for op in dict.fromkeys(route)}.values()]
    types = types if len(types) <= 9 else [*types[:5], "...", *types[-3:]]
    gradients = [v for v in spoilt if v is not study.loss]
    results = ["the loss"] * (len(gradients) < len(spoilt))
    results += [f"the gradient of {names(gradients)}"] * bool(gradients)
    way = f", by way of {' -> '.join(types)}" if types else ""
    return f"It spoils {' and '.join(results)}{way}."


def _operands(search: Search, op: Operator, spot: Spot, position: tuple[int, ...]) -> str:
    labels = input_names(op)
    parts = []
    for i, variable in enumerate(op.inputs[:6]):
        x = np.asarray(search.value(variable, spot.steps))
        if search.study.is_elementwise(op):
            x = np.broadcast_to(x, spot.mask.shape)[position]
        label = labels[i] if i < len(labels) else variable.name
        # A captured op's other inputs only order it.
        if x.size and (i < len(labels) or not isinstance(op.definition, ForeignOpDef)):
            low, high = float(x.min()), float(x.max())
            parts.append(
                f"{label} from {low:.4g} to {high:.4g}" if low < high else f"{label} = {low:.6g}"
            )
    return f"Its operands: {', '.join(parts) or 'none'}."


def _remedy(study: Study, op: Operator) -> str:
    culprit = study.users_op(op)
    if isinstance(culprit.definition, ForeignOpDef) and culprit.definition.cause:
        return culprit.definition.cause
    if op.role == "backward" and (is_users(culprit) or (op.body and op.body.source)):
        return "Look in its rule for 0 / 0, log(0) or 0 * Inf."
    kind = _ALIKE.get(meaning(culprit), meaning(culprit))
    feeder = culprit.inputs[0].op if culprit.inputs else None
    while feeder and meaning(feeder) in ("gather", "slice", "reshape", "take_along_axis"):
        feeder = feeder.inputs[0].op
    if kind == "log" and feeder and (squash := meaning(feeder)) in ("softmax", "sigmoid"):
        stable = "fl.log_softmax" if squash == "softmax" else "fl.logsigmoid"
        return f"The {squash} before it underflowed to 0. Use {stable} in place of the two."
    return _REMEDIES.get(
        kind, "Check its operands' range. If they grew huge, scale or clip them earlier."
    )


def _is_chosen_from(study: Study, op: Operator) -> bool:
    """Whether an op's result soon becomes one side of a `where`."""
    ops = [op]
    for _ in range(4):
        ops = [user for op in ops[:8] for v in op.outputs for user in study.users.get(v, ())]
        if any(user.type in ("where", "masked_fill") for user in ops):
            return True
    return False
