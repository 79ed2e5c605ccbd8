"""What was mistyped in a rule: the one edit after which it gives the numeric gradient."""

import inspect
import itertools
from contextlib import suppress

import numpy as np

from fluidnb.debugger.check.mistakes.edits import Edits
from fluidnb.debugger.check.mistakes.sample import Sample, types_of
from fluidnb.debugger.check.mistakes.trial import UNFIT, Call, Changes, Trial
from fluidnb.debugger.noise import norm
from fluidnb.debugger.report import Mistake
from fluidnb.program import Array, Scratch, Variable
from fluidnb.program.formula import assigned_names, expression
from fluidnb.registry.definition import Function
from fluidnb.registry.operands import as_variable
from fluidnb.registry.rules import rule_in_force, rule_line, trace_rule

MAX_WORK = 20_000_000  # of all edits together, in elements computed; a call counts as 1,000
_MENDED, _EXACT = 1e-4, 1e-7  # the share of the error that may remain; that ends the search
_PARTS = {"add": "term", "subtract": "term", "multiply": "factor", "divide": "divisor"}


def mistyped(sample: Sample, kernel: Trial | None) -> Mistake | None:
    rule = rule_in_force(sample.definition)
    is_users = not sample.definition.builtin or rule_line(rule)
    if rule is None or not is_users or (trial := _rule_trial(sample, rule)) is None:
        return None

    def error(changes: Changes) -> Array:
        return sample.error(*trial.run(changes))

    names = {v: name for v, name in assigned_names(trial.block).items() if v in trial.values}
    known = [v for v in names if v.is_float]
    count = len(sample.outputs)
    outputs = trial.block.inputs[count : 2 * count]
    with suppress(*UNFIT):
        known += _kernels_terms(trial, kernel, known + outputs) if kernel else []
    names |= zip(trial.block.inputs, _argument_names(rule, count), strict=False)
    work = sum(1000 + op.outputs[0].size for op in trial.ops) // 2 + 1000  # about half are redone
    least, best = _MENDED, None
    for name, changes in itertools.islice(Edits(trial, known, error), MAX_WORK // int(work)):
        with suppress(*UNFIT):
            # Another edit may come close, as one that only moves an epsilon does.
            if (left := norm(error(changes))) < least:
                least, best = left / 10, Mistake(name, _in_words(trial, changes, names, outputs))
        if least < _EXACT / 10:
            break
    return best


def _rule_trial(sample: Sample, rule: Function) -> Trial | None:
    types = types_of(sample.inputs), types_of(sample.outputs)
    arguments = [*sample.upstream, *sample.outputs, *sample.inputs]
    with suppress(*UNFIT):
        block, gradients = trace_rule(sample.definition, rule, *types, sample.attrs, Scratch())
        result, everything = gradients[sample.index], [g for g in gradients if g is not None]
        if result is not None and Trial.suits(block, [result]):
            trial = Trial(block, arguments, [result])
            if Trial.suits(block, everything):  # an edit may need a term of another gradient
                trial.values |= Trial(block, arguments, everything).values
            # The rule in force may not be the one that was checked, or may depend on sizes.
            if norm(sample.error(trial.values[result]) - sample.error(sample.analytic)) < _MENDED:
                return trial
    return None


def _kernels_terms(trial: Trial, kernel: Trial, named: list[Variable]) -> list[Variable]:
    """What the kernel computes on its way, added to the rule's block for edits to use."""
    program, inputs = trial.block.program, kernel.block.inputs
    copies = dict(zip(inputs, trial.block.inputs[-len(inputs) :], strict=True))
    for op in kernel.ops:
        copies |= {v: as_variable(v.value, program) for v in op.inputs if v.kind == "constant"}
        added = trial.added(Call(op.definition, [copies[v] for v in op.inputs], op.attrs))
        copies.update(zip(op.outputs, added if type(added) is tuple else [added], strict=True))
        for v, twin in itertools.product(op.outputs, named):  # the rule's own name reads better
            if v.type == twin.type and np.allclose(kernel.values[v], trial.values[twin], 1e-12, 0):
                copies[v] = twin
    trial.values |= {copy: kernel.values[v] for v, copy in copies.items()}
    old = {*named, *trial.block.inputs}
    return [v for v in copies.values() if v.is_float and v not in old]


def _argument_names(rule: Function, outputs: int) -> list[str]:
    parameters = inspect.signature(rule).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if outputs > 1:
        names[:2] = [f"{name}[{i}]" for name in names[:2] for i in range(outputs)]
    return names


def _in_words(
    trial: Trial, changes: Changes, names: dict[Variable, str], outputs: list[Variable]
) -> str:
    (old, term), *others = changes.items()
    new = as_variable(trial.added(term), trial.block.program)
    written = f"`{expression(old, names)}`"
    if old.op and old.op.type in _PARTS and new is old.op.inputs[0]:
        extra = names.get(old.op.inputs[1]) or expression(old.op.inputs[1], names)
        return f"has a {_PARTS[old.op.type]} `{extra}` too many in {written}"
    inner = {v: name for v, name in names.items() if v is not old or v.op is None}
    needed = f"`{names.get(new) or expression(new, inner)}`"
    if old in names and new in names:
        written = f"`{names[old]}`"
    if old.op is None and new.op is None:  # a rule's parameters may be in the wrong order
        written += " (the op's output)" * (old in set(outputs))
        needed += " (the op's output)" * (new in set(outputs))
    if others:
        return f"has {written} and {needed} the wrong way round"
    return f"has {written} where it needs {needed}"
