"""Parameters with no gradient, or an all-zero one, and the op where it is lost."""

from collections import deque
from collections.abc import Collection, Iterator

from fluidnb.backward.generate import cut_of
from fluidnb.backward.paths import gradient_sources, value_sources
from fluidnb.control_flow import Loop, LoopDef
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
    for op in study.ops:
        if op.role != "forward" or not isinstance(op.definition, LoopDef):
            continue
        loop = Loop(op)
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
                    f"No gradient flows back through time in `{op.type}`: its state is cut at "
                    "every step."
                )
                remedy = "If the cut is not meant, remove it; no step can learn from a later one."
                yield Finding("cut_gradient", study.users_op(stops[0]), headline, [remedy])


def zero_gradients(
    study: Study, records: Records, explained: Collection[Operator]
) -> Iterator[Finding]:
    """`explained` are ops already reported as dead."""
    flows: dict[Variable, bool] = {}

    def is_flowing(variable: Variable) -> bool:
        if variable not in flows:
            gradients, ran = records[study.gradients[variable]], records[variable]
            flows[variable] = any(g.any() for steps, g in gradients.items() if steps in ran)
        return flows[variable]

    groups: dict[Operator | None, list[Variable]] = {}
    for variable in study.wanted:
        if variable in study.gradients and records[variable][()].size and not is_flowing(variable):
            onward = study.memo("onward", lambda: _onward(study))
            todo, seen = deque([variable]), {variable}
            while todo and not is_flowing(nearest := todo.popleft()):
                todo += [v for v in onward.get(nearest, ()) if v not in seen]
                seen.update(todo)
            groups.setdefault(nearest.op if is_flowing(nearest) else None, []).append(variable)
    for op, variables in groups.items():
        originals = [study.original(v) for v in variables]
        # A choice that the data makes is no cut; one that hangs on the parameters can stay shut.
        chooses = op is not None and op.type == "where" and not _depends_on(op.inputs[0], variables)
        if op is not None and (op.blocks or chooses):
            headline = (
                f"{names(variables)}: no gradient on this feed, as `{op.type}` does not run or "
                "choose that part."
            )
            yield Finding("unused_parameter", study.users_op(op), headline, variables=originals)
        # A sum only lets gradients cancel, as they must for a bias before a normalisation.
        elif op is not None and op not in explained and not _only_adds(op, variables):
            # A loss of exactly 0 has nothing left to teach.
            is_loss, values = meaning(op) in _LOSSES, records[op.outputs[0]].values()
            if not is_loss or any(y.any() for y in values):
                yield _zeroed(study, records, op, originals)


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


def _zeroed(study: Study, records: Records, op: Operator, variables: list[Variable]) -> Finding:
    def is_zero(v: Variable) -> bool:
        return not (
            v.value.any() if v.kind == "constant" else any(x.any() for x in records[v].values())
        )

    zeros = [v for v in op.inputs if v.is_float and is_zero(v)]
    cause = (
        f"Its input {names(zeros[:1])} is all zeros."
        if zeros
        else "Its slope is 0 at every element, or its gradients cancel."
    )
    headline = f"The gradient of {names(variables)} is all zeros: `{op.type}` passes none back."
    return Finding("cut_gradient", study.users_op(op), headline, [cause], (), variables)


def _onward(study: Study) -> dict[Variable, list[Variable]]:
    """For each variable, those on the way to the loss that are computed directly from it."""
    onward: dict[Variable, list[Variable]] = {}
    for variable in study.gradients:
        for source in gradient_sources(variable):
            onward.setdefault(source, []).append(variable)
    return onward
