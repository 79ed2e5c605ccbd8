"""What a rule overlooks in its kernel: it is the right gradient of that kernel with a part cut."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fluidnb import ops
from fluidnb.debugger.check.mistakes.sample import Sample, types_of
from fluidnb.debugger.check.mistakes.trial import UNFIT, Call, Changes, Trial
from fluidnb.debugger.noise import noise, norm
from fluidnb.debugger.report import Mistake
from fluidnb.program import Scratch, Variable
from fluidnb.program.formula import assigned_names, expression
from fluidnb.registry.kernels import trace_kernel

_Cut = tuple[Changes, str, list[Variable]]  # with the mistake, and what its words mention
_WORDS = {
    ("missing_chain", 1): "leaves out the derivative of `{}`, which the chain rule multiplies by",
    ("missing_term", 1): "lacks a term: it treats `{}` as a constant",
    ("missing_term", 2): "lacks a term: it treats the `{}` in `{}` as a constant",
}


def overlooked(sample: Sample, trial: Trial) -> Mistake | None:
    x, value = trial.block.inputs[sample.index], sample.inputs[sample.index]
    step = 1e-6 * noise(value.shape, 3) * value  # no element changes its sign
    claimed = 2 * np.vdot(sample.analytic, step)

    def gap(changes: Changes) -> float:
        after, before = (trial.run({**changes, x: value + s}) for s in (step, -step))
        outputs = zip(sample.upstream, after, before, strict=True)
        return float(abs(sum(np.vdot(dy, a - b) for dy, a, b in outputs) - claimed))

    whole = gap({})
    for changes, name, parts in _cuts(trial, x):
        with suppress(*UNFIT):
            if gap(changes) < 1e-5 * whole:
                names = assigned_names(trial.block)
                texts = [expression(v, names) for v in parts]
                if parts[0] in names:
                    texts[0] = names[parts[0]] + f" = {texts[0]}" * (len(parts) == 1)
                return Mistake(name, _WORDS[name, len(parts)].format(*texts))
    return None


def kernel_trial(sample: Sample) -> Trial | None:
    if sample.definition.builtin:  # a user has not seen inside ours
        return None
    with suppress(Exception):  # many kernels work on arrays only
        types = types_of(sample.inputs)
        body = trace_kernel(sample.definition, types, sample.attrs, Scratch()).body
        if body is not None and Trial.suits(body, body.outputs):
            trial = Trial(body, sample.inputs, body.outputs)
            pairs = zip(trial.run({}), sample.outputs, strict=True)
            if all(a.shape == b.shape and norm(a - b) <= 1e-9 * norm(b) for a, b in pairs):
                return trial
    return None


def _cuts(trial: Trial, x: Variable) -> Iterator[_Cut]:
    """Each leaves the kernel's values as they are, and changes only its slope."""
    moved, values = {x: [x]}, trial.values  # each term that x moves, with the operands it moves by
    for op in trial.ops:
        if operands := [v for v in op.inputs if v in moved]:
            moved |= {v: operands for v in op.outputs if v.is_float}
    terms = [*moved][1:]
    for v in reversed(terms):
        yield {v: values[v]}, "missing_term", [v]
    uses = Counter(v for op in trial.ops for v in op.inputs)
    for op in (op for op in trial.ops if len(op.outputs) == 1):
        for place, v in enumerate(op.inputs):
            if v in moved and uses[v] > 1:
                changes = {op.outputs[0]: Call.of(op, place, values[v])}
                yield changes, "missing_term", [v, op.outputs[0]]
    for v in terms:
        for source in dict.fromkeys([x, *moved[v]] if len(moved[v]) == 1 else [x]):
            if source.shape == v.shape:
                shift = Call(ops.subtract, [source, values[source]])
                yield {v: Call(ops.add, [values[v], shift])}, "missing_chain", [v]
