"""What was mistyped in a rule: the one edit after which it gives the numeric gradient."""

import inspect
import itertools
from contextlib import suppress

from fluidnb.debugger.check.mistakes.edits import Edits
from fluidnb.debugger.check.mistakes.sample import Sample, types_of
from fluidnb.debugger.check.mistakes.trial import UNFIT, Call, Changes, Trial
from fluidnb.debugger.noise import norm
from fluidnb.debugger.report import Mistake
from fluidnb.program import Array, Block, Scratch, Variable
from fluidnb.program.formula import expression
from fluidnb.registry.definition import Function
from fluidnb.registry.operands import as_variable
from fluidnb.registry.rules import rule_in_force, rule_line, trace_rule

MAX_WORK = 20_000_000  # of all edits together, in elements computed; a call counts as 1,000
_MENDED, _EXACT = 1e-4, 1e-7  # the share of the error that may remain; that ends the search
_PARTS = {"add": "term", "subtract": "term", "multiply": "factor", "divide": "divisor"}


def mistyped(sample: Sample, kernel: Trial | None) -> Mistake | None:
    rule = rule_in_force(sample.op.definition)
    if rule is None or rule_line(rule) is None or (trial := _rule_trial(sample, rule)) is None:
        return None

    def error(changes: Changes) -> Array:
        return sample.error(*trial.run(changes))

    edits = Edits(trial, _kernels_terms(trial, kernel) if kernel else [], error)
    work = sum(1000 + op.outputs[0].size for op in trial.ops) // 2 + 1000  # about half are redone
    least, best = _MENDED, None
    for name, changes in itertools.islice(edits, MAX_WORK // int(work)):
        with suppress(*UNFIT):
            # Another edit may come close, as one that only moves an epsilon does.
            if (left := norm(error(changes))) < least:
                (old, term), *others = changes.items()
                new = as_variable(trial.added(term), trial.block.program)
                least, best = left / 10, (name, old, new, bool(others))
        if least < _EXACT / 10:
            break
    if best is None:
        return None
    _name_arguments(trial.block, rule, len(sample.outputs))
    outputs = trial.block.inputs[len(sample.outputs) :][: len(sample.outputs)]
    return _in_words(*best, set(outputs))


def _kernels_terms(trial: Trial, kernel: Trial) -> list[Variable]:
    """What the kernel computes on its way, added to the rule's block for edits to use."""
    program, inputs = trial.block.program, kernel.block.inputs
    copies = dict(zip(inputs, trial.block.inputs[-len(inputs) :], strict=True))
    for op in kernel.ops:
        copies |= {v: as_variable(v.value, program) for v in op.inputs if v.kind == "constant"}
        added = trial.added(Call(op.definition, [copies[v] for v in op.inputs], op.attrs))
        copies.update(zip(op.outputs, added if type(added) is tuple else [added], strict=True))
    trial.values |= {copy: kernel.values[v] for v, copy in copies.items()}
    return [v for v in copies.values() if v.is_float and v.kind != "input"]


def _rule_trial(sample: Sample, rule: Function) -> Trial | None:
    definition = sample.op.definition.current
    types = types_of(sample.inputs), types_of(sample.outputs)
    with suppress(*UNFIT):
        block, gradients = trace_rule(definition, rule, *types, sample.attrs, Scratch())
        if (result := gradients[sample.index]) is not None and Trial.suits(block, [result]):
            trial = Trial(block, [*sample.upstream, *sample.outputs, *sample.inputs], [result])
            # The rule in force may not be the one that was checked, or may depend on sizes.
            if norm(sample.error(trial.values[result]) - sample.error(sample.analytic)) < _MENDED:
                return trial
    return None


def _name_arguments(block: Block, rule: Function, outputs: int) -> None:
    """Use the names that the rule's author gave them."""
    parameters = inspect.signature(rule).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if outputs > 1:
        names[:2] = [f"{name}[{i}]" for name in names[:2] for i in range(outputs)]
    for variable, name in zip(block.inputs, names, strict=False):
        variable.name = name


def _in_words(
    name: str, old: Variable, new: Variable, is_swap: bool, outputs: set[Variable]
) -> Mistake:
    if old.op and old.op.type in _PARTS and new is old.op.inputs[0]:
        extra = expression(old.op.inputs[1])
        return Mistake(
            name, f"has a {_PARTS[old.op.type]} `{extra}` too many in `{expression(old)}`"
        )
    written, needed = (
        f"`{expression(v)}`" + " (the op's output)" * (v in outputs and not (old.op or new.op))
        for v in (old, new)
    )
    if is_swap:
        return Mistake(name, f"has {written} and {needed} the wrong way round")
    return Mistake(name, f"has {written} where it needs {needed}")
