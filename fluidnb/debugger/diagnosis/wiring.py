"""Mistakes in how ops are joined, which give right gradients of the wrong loss."""

from collections.abc import Iterator

from fluidnb.backward.paths import gradient_sources
from fluidnb.debugger.foreign import meaning
from fluidnb.debugger.report import Finding
from fluidnb.debugger.structure import is_elementwise
from fluidnb.debugger.study import Study
from fluidnb.program import Operator, Variable
from fluidnb.program.dims import show_shape

_REDUCTIONS = ("mean", "reduce_sum", "norm")
_DIFFERENCES = ("subtract", "squared_error")
_TAKES_LOGITS = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "softmax_cross_entropy"), "softmax"),
    "sigmoid_cross_entropy": "sigmoid",
}
_KEEPS_VALUES = (
    "reshape",
    "transpose",
    "squeeze",
    "expand_dims",
    "slice",
    "gather",
    "cast",
    "identity",
    "dropout",
    "mask_rows",
)


def wiring_findings(study: Study) -> list[Finding]:
    def find() -> list[Finding]:
        return [f for op in study.ops if op.role == "forward" for f in _at(study, op)]

    return list(study.memo("wiring", find))


def _at(study: Study, op: Operator) -> Iterator[Finding]:
    if squash := _TAKES_LOGITS.get(meaning(op)):
        firsts = (first for first in _makers(op.inputs[0]) if _squash_of(first) == squash)
        if (first := next(firsts, None)) and _same_axis(first, op):
            headline = f"`{op.type}` gets the output of `{squash}`, so {squash} is applied twice."
            details = [f"The first is in {first.source}"] * (first.source[:2] != op.source[:2])
            details.append(
                "Probabilities lie so close together that the loss cannot fall far. Pass the "
                "logits."
            )
            yield Finding("double_softmax", study.users_op(op), headline, details)
    if len(arrays := [v for v in op.inputs if v.shape]) == 2 and len(op.outputs) == 1:
        for column, row in (arrays, arrays[::-1]):
            if _compares_all_pairs(op, column, row) and _is_only_averaged(study, op.outputs[0]):
                pairs = (*row.shape, row.shape[-1])
                shapes = [show_shape(shape) for shape in (column.shape, row.shape, pairs)]
                headline = (
                    f"`{op.type}` broadcasts {shapes[0]} against {shapes[1]} to {shapes[2]}, so "
                    "the loss compares every example with every other."
                )
                remedy = f"Give both one shape, for example with `[..., 0]` on the {shapes[0]} one."
                yield Finding("suspicious_broadcast", study.users_op(op), headline, [remedy])


def _squash_of(op: Operator) -> str:
    """What an op gives: "softmax" also for exp(log_softmax(x)) and exp(x) / sum(exp(x))."""
    makers = [meaning(v.op) if v.op else "" for v in op.inputs]
    spelt_out = {"exp": ["log_softmax"], "divide": ["exp", "reduce_sum"]}
    return (
        "softmax" if spelt_out.get(meaning(op)) == makers else meaning(op).removeprefix("masked_")
    )


def _makers(variable: Variable) -> Iterator[Operator]:
    """The ops that computed these values, before they were moved about."""
    todo = [variable]
    while todo:
        if (op := (variable := todo.pop()).op) is None:
            continue
        if op.blocks:  # a loop's step, or either branch
            todo += [v for v in gradient_sources(variable) if v.block.owner is op]
        elif meaning(op) in _KEEPS_VALUES:
            todo.append(op.inputs[op.type == "mask_rows"])
        else:
            yield op


def _same_axis(first: Operator, second: Operator) -> bool:
    """Normalising rows and then columns is deliberate."""
    if second.inputs[0].op is not first or "axis" not in first.attrs:
        return True
    a, b = (op.attrs["axis"] for op in (first, second))
    return a == b or (
        isinstance(a, int) and isinstance(b, int) and abs(a - b) == first.outputs[0].ndim
    )


def _compares_all_pairs(op: Operator, column: Variable, row: Variable) -> bool:
    if not row.shape or column.shape != (*row.shape, 1) or row.shape[-1] == 1:
        return False
    on_purpose = column.op is not None and (
        meaning(column.op) == "expand_dims" or None in column.op.attrs.get("key", ())
    )
    # An axis added just for this, to an array that also appears plain, asks for all pairs.
    if on_purpose and (meaning(op) not in _DIFFERENCES or column.op.inputs[0] is row):  # type: ignore[union-attr]
        return False
    if meaning(op) == "squared_error" and not op.outputs[0].shape:  # it averages them itself
        return True
    return op.outputs[0].ndim == column.ndim and op.outputs[0].shape[-1] != 1 and is_elementwise(op)


def _is_only_averaged(study: Study, pairs: Variable) -> bool:
    """Whether a table of all pairs is averaged away, with no real table to go with it."""
    if not pairs.shape:
        return True
    tables = [pairs]
    for table in tables:
        if (owner := table.block.owner) is not None:  # it may be averaged outside its step
            tables += [
                y for v, y in zip(table.block.outputs, owner.outputs, strict=False) if v is table
            ]
        for user in study.users.get(table, ()):
            if meaning(user) in _REDUCTIONS:
                return True
            others = [v for v in user.inputs if v.shape == table.shape and v is not table]
            real = [v for v in others if v.op is None or not is_elementwise(v.op)]
            passes = user.type == "mask_rows" or (not user.blocks and is_elementwise(user))
            if passes and not real and len(tables) < 64:
                tables += user.outputs
    return False
