"""Parameters with no gradient, or an all-zero one, and the op where it is lost."""

from collections import deque
from collections.abc import Callable, Collection, Iterator

from fluidnb.backward.generate import cut_of
from fluidnb.backward.paths import gradient_sources, value_sources
from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.report import Finding, names
from fluidnb.debugger.study import Records, Study
from fluidnb.program import Operator, Variable

_LOSSES = (
    "softmax_cross_entropy",
    "sigmoid_cross_entropy",
    "squared_error",
    "huber_loss",
    "hinge_loss",
)


def missing_gradients(study: Study) -> list[Finding]:
    return list(study.memo("missing", lambda: list(_missing_gradients(study))))


def _missing_gradients(study: Study) -> Iterator[Finding]:
    groups: dict[tuple[Operator | None, str, bool], list[Variable]] = {}
    for variable in study.wanted:
        chosen = variable.kind == "parameter" or not study.falls_back_to_data
        # A flag on the parameter itself freezes it on purpose.
        if variable not in study.gradients and chosen and not study.stops.hold(variable):
            cut = cut_of(study.backward, variable, study.stops)
            groups.setdefault(cut, []).append(study.original(variable))
    for (op, reason, connected), variables in groups.items():
        if connected:
            headline = f"No gradient reaches {names(variables)}: {reason}."
            remedy = "If the cut is not meant, remove it; nothing before it can learn."
            yield Finding(
                "cut_gradient", op and study.users_op(op), headline, [remedy], (), variables
            )
        else:
            headline = f"The loss does not use {names(variables)}."
            yield Finding("unused_parameter", None, headline, variables=variables)


def cut_states(study: Study) -> list[Finding]:
    """Loops whose state is detached at each step, so that no gradient goes back in time."""
    return list(study.memo("cut states", lambda: list(_cut_states(study))))


def _cut_states(study: Study) -> Iterator[Finding]:
    for loop in study.loops:
        # With lengths, padded rows carry the state past the step: look at what the step reads.
        read = {
            s: user.outputs[0]
            for s in loop.states
            for user in study.users.get(s, ())
            if user.type == "skip_padding"
        }
        for state, final in zip(loop.states, loop.finals, strict=True):
            state = read.get(state, state)
            stops = [u for u in study.users.get(state, ()) if meaning(u) == "stop_gradient"]
            if (
                stops
                and state not in study.gradients
                and not study.path.isdisjoint((final, *loop.stacks))
            ):
                headline = (
                    f"No gradient flows back through time in `{loop.op.type}`: its state is cut at "
                    "every step."
                )
                remedy = "If the cut is not meant, remove it; no step can learn from a later one."
                yield Finding("cut_gradient", study.users_op(stops[0]), headline, [remedy])


def zero_gradients(
    study: Study, records: Records, explained: Collection[Operator], noisy: Collection[Variable]
) -> Iterator[Finding]:
    """`explained` are ops already reported as dead; `noisy` gradients are as good as zeros."""
    flows = dict.fromkeys(noisy, False)

    def is_flowing(variable: Variable) -> bool:
        if variable not in flows:
            gradients, ran = records[study.gradients[variable]], records[variable]
            flows[variable] = any(g.any() for steps, g in gradients.items() if steps in ran)
        return flows[variable]

    groups: dict[Operator, list[Variable]] = {}
    for variable in study.wanted:
        exists = variable in study.gradients and records[variable][()].size
        if exists and not is_flowing(variable) and (op := _stopper(study, variable, is_flowing)):
            groups.setdefault(op, []).append(variable)
    for op, variables in groups.items():
        originals = [study.original(v) for v in variables]
        # A choice that the data makes is no cut; one that hangs on the parameters can stay shut.
        if op.blocks or (op.type == "where" and not _depends_on(op.inputs[0], variables)):
            headline = (
                f"{names(variables)}: no gradient on this feed, as `{op.type}` does not run or "
                "choose that part."
            )
            yield Finding("unused_parameter", study.users_op(op), headline, variables=originals)
        # A sum only lets gradients cancel, as they must for a bias before a normalisation.
        elif op in explained or _only_adds(op, variables):
            continue
        elif any(v in noisy for v in variables):
            headline = (
                f"The gradient of {names(variables)} is only rounding noise: it cancels in "
                f"`{op.type}`."
            )
            cause = "The loss cannot change that way. A softmax, for one, always adds up to 1."
            yield Finding("cut_gradient", study.users_op(op), headline, [cause], (), originals)
        elif not _is_solved(records, op):
            yield _zeroed(study, records, op, originals, is_flowing)


def _stopper(
    study: Study, variable: Variable, is_flowing: Callable[[Variable], bool]
) -> Operator | None:
    """The nearest op on the way to the loss whose output still has a gradient."""
    onward = study.memo("onward", lambda: _onward(study))
    todo, seen = deque([variable]), {variable}
    while todo:
        if is_flowing(nearest := todo.popleft()):
            return nearest.op
        later = [v for v in onward.get(nearest, ()) if v not in seen]
        todo += later
        seen.update(later)
    return None


def _depends_on(variable: Variable, sources: list[Variable]) -> bool:
    todo, seen = [variable], {variable}
    while todo:
        found = set(value_sources(todo.pop())) - seen
        seen |= found
        todo += found
    return not seen.isdisjoint(sources)


def _only_adds(op: Operator, variables: list[Variable]) -> bool:
    biases = all(v.ndim <= 1 for v in variables)
    return biases and meaning(op) in ("add", "subtract", "conv2d", "linear")


def _is_solved(records: Records, op: Operator) -> bool:
    """A loss of exactly 0 has nothing left to teach, unless there was just one class to pick."""
    if meaning(op) == "softmax_cross_entropy" and op.inputs[0].shape[-1] == 1:
        return False
    return meaning(op) in _LOSSES and not any(y.any() for y in records[op.outputs[0]].values())


def _zeroed(
    study: Study,
    records: Records,
    op: Operator,
    variables: list[Variable],
    is_flowing: Callable[[Variable], bool],
) -> Finding:
    def is_zero(v: Variable) -> bool:
        return not any(
            x.any() for x in ([v.value] if v.kind == "constant" else records[v].values())
        )

    cause = "Its slope is 0 at every element, or its gradients cancel."
    for zero in [v for v in op.inputs if v.is_float and is_zero(v)][:1]:
        cause = f"Its input `{zero.name}` is all zeros."
        if zero in study.path and zero in study.gradients and is_flowing(zero):
            cause += " That one does learn, so the first update ends this, as LoRA intends."
    headline = f"The gradient of {names(variables)} is all zeros: `{op.type}` passes none back."
    return Finding("cut_gradient", study.users_op(op), headline, [cause], (), variables)


def _onward(study: Study) -> dict[Variable, list[Variable]]:
    """For each variable, those on the way to the loss that are computed directly from it."""
    onward: dict[Variable, list[Variable]] = {}
    for variable in study.gradients:
        for source in gradient_sources(variable):
            onward.setdefault(source, []).append(variable)
    return onward
