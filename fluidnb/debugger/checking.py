"""`check_gradients`: numeric against analytic, for each op alone and for the whole program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fluidnb import ops
from fluidnb.debugger.comparison import Comparison, compare_input, compare_variable
from fluidnb.debugger.cuts import missing_gradients
from fluidnb.debugger.noise import noise
from fluidnb.debugger.non_finite import non_finite_findings
from fluidnb.debugger.op_findings import (
    CheckedOp,
    check_op_alone,
    prepare,
    subjects_of,
    upstream_of,
    users_rule,
)
from fluidnb.debugger.probes import Subject, probes_of
from fluidnb.debugger.progress import with_progress
from fluidnb.debugger.report import Finding, Report, count, names, show_position
from fluidnb.debugger.slopes import Verdict
from fluidnb.debugger.structure import is_elementwise
from fluidnb.debugger.study import Run, Steps, Study, study_of
from fluidnb.debugger.whole_check import Projection, WholeCheck
from fluidnb.executor.feeding import Feed
from fluidnb.ops.shapes import require_count
from fluidnb.program import Error, Operator, Program, Variable
from fluidnb.program.declare import parameter
from fluidnb.program.types import as_array


@dataclass(eq=False, repr=False)
class GradientCheck(Report):
    """A report, with the numbers behind it. Names and ops may be the user's or `.program`'s."""

    whole: WholeCheck = field(kw_only=True)
    ops: list[CheckedOp] = field(kw_only=True)
    compared: dict[Variable, Comparison] = field(kw_only=True)

    @property
    def variables(self) -> list[Variable]:
        """The parameters or data whose gradients were checked."""
        return [self.run.study.original(v) for v in self.whole.variables]

    def compare(self, variable: Variable | str, every_element: bool = False) -> Comparison:
        """The loss's numeric and analytic gradients for a variable, at 256 elements or all."""
        own = self.run.study.find(variable)
        if not any(own is v for v in self.whole.variables):
            raise Error(
                f"`{own.name}` was not checked.", f"These were: {names(self.variables, 9)}."
            )
        if own not in self.compared or (
            every_element and np.isnan(self.compared[own].numeric).any()
        ):
            with np.errstate(all="ignore"):
                self.compared[own] = compare_variable(self.whole, own, every_element)
        return self.compared[own]

    def compare_op(self, op: Operator | str) -> list[Comparison]:
        """An op's own gradients for each input, given the op or the name of an output.

        In a loop, axis 0 counts the op's executions. An elementwise op's arrays have the shape of
        its output, as they are before the sum over any broadcast axes.
        """
        study = self.run.study
        own = study.find(op if isinstance(op, str) else op.outputs[0]).op
        checked = next((checked for checked in self.ops if checked.op is own), None)
        if checked is None:
            raise Error("That op is not between the checked variables and the loss.")
        with np.errstate(all="ignore"):
            for probe in probes_of(self.run, self.whole.records, checked.subject):
                check, _ = prepare(study, probe)
                return [compare_input(check, i, check.outcome(i)) for i in probe.varied]
        return []


def check_gradients(
    loss: Variable,
    feed: Feed | None = None,
    every_element: bool = False,
    *,
    variables: Iterable[Variable | str] | None = None,
    order: int = 1,
    training: bool = True,
) -> GradientCheck:
    """Compare numeric and analytic gradients, and name the op, line, step and mistake if wrong.

    Each op is checked alone on the inputs that it really received, and the loss as a whole; all in
    float64, with dropout masks and stopped values held fixed. `variables` picks parameters or data
    (default: the parameters, or the data if there are none). `every_element` also moves each of
    their elements alone. `order=2` checks second derivatives too. The program is not changed.
    """
    if isinstance(variables, Iterator):
        variables = list(variables)
    with np.errstate(all="ignore"):
        for level in range(1, require_count("order", order) + 1):
            study = study_of(loss, "check_gradients", variables, order=level)
            report = _check(Run(study, feed, training, double=True), bool(every_element))
            if level == 1:
                first = report
            elif not report.variables:  # the last gradients were constants
                break
            else:  # the lower orders have said what there is to say about the forward pass
                news = [f for f in report.findings if f.severity == "fault" or f.unverified]
                first.findings[:0] = news
                first.scope += f" Derivatives of order {level} were checked too."
            if not report.ok:
                break
    return first


def _check(run: Run, every_element: bool) -> GradientCheck:
    study = run.study
    subjects = study.memo("subjects", lambda: subjects_of(study))
    records = run.record(study.memo("read", lambda: [*_to_record(study, subjects)]))
    whole = WholeCheck(run, records)
    checked = [check_op_alone(run, records, one) for one in with_progress(subjects, "Checking ops")]
    said = {(f.op, f.headline): f for one in checked for f in one.findings}
    findings = list(said.values())
    findings += [*non_finite_findings(run, records), *missing_gradients(study)]
    compared = {v: compare_variable(whole, v, True) for v in whole.variables if every_element}
    if not whole.variables:
        findings.append(
            Finding("unresolved", None, "The loss has no gradient to check.", unverified=True)
        )
    # Differences of the whole loss say nothing new once an op is known to be wrong or erratic.
    elif not any(f.severity == "fault" or f.mistake for f in findings):
        findings += _whole_findings(whole, checked, compared)
    scope = f"Checked in float64: {count(len(checked), 'op')}"
    scope += f", and the loss's gradient for {names(whole.variables)}." if whole.variables else "."
    if whole.held:
        scope += f" Values behind stop_gradient were held fixed: {names(whole.held)}."
    return GradientCheck(findings, scope, run=run, whole=whole, ops=checked, compared=compared)


def _to_record(study: Study, subjects: list[Subject]) -> Iterator[Variable]:
    yield from (*WholeCheck.needs(study), study.loss)
    for op, grad_op, *_ in subjects:
        yield from (v for v in (*op.inputs, *op.outputs) if v.kind != "constant")
        yield from upstream_of(study, op) if users_rule(op, grad_op) else ()


def _whole_findings(
    whole: WholeCheck, checked: Sequence[CheckedOp], compared: dict[Variable, Comparison]
) -> Iterator[Finding]:
    kinked = [one for one in checked if one.kinks]
    if (found := _hidden_slope(whole, kinked)) is not None:
        yield found
        return
    for variable, comparison in compared.items():
        for place in np.flatnonzero(comparison.verdicts == Verdict.WRONG)[:8]:
            slope = whole.at_element(variable, (), place)
            if slope.verdict == "differs":
                yield _differs(whole, kinked, [variable], slope, (), place)
                return
    joint = whole.along(whole.variables, 0)
    groups = [whole.variables] * (joint.verdict == "differs")
    switches = sum(op.type in ("where", "cond") for op in whole.run.study.ops)
    if joint.verdict == "kinked" and len(kinked) + switches > 1:  # one may hide the others' sum
        groups += [[v] for v in whole.variables[:8]]
    for group in groups:  # kinks can cancel by chance along one direction, but not along two
        if all(whole.along(group, seed).verdict == "differs" for seed in (1, 2)):
            finding = _differs(whole, kinked, group, whole.along(group, 1))
            # With no kink to blame, backward generation is at fault, and that shows nearby too.
            unsure = any(one.status == "unresolved" for one in checked)
            if finding.op or (not unsure and whole.nearby().verdict == "differs"):
                yield finding
                return
    if joint.verdict != "agrees" and whole.nearby().verdict != "agrees":
        yield Finding(
            "unresolved",
            None,
            "The loss as a whole is too flat or too erratic to check by differences.",
            ["Each op's rule was still checked alone."],
        )


def _hidden_slope(whole: WholeCheck, kinked: Sequence[CheckedOp]) -> Finding | None:
    """Look for kinked ops that add up to a smooth function, at the values that they share."""
    study = whole.run.study
    reached: dict[Variable, list[CheckedOp]] = {}
    for one in kinked:
        todo = [one.op]
        for op in todo:
            for v in op.inputs if len(todo) < 32 and is_elementwise(op) else ():
                if (
                    v in study.gradients
                    and v.shape == one.op.outputs[0].shape
                    and v.block is op.block
                ):
                    reached.setdefault(v, []).append(one)
                    todo += [v.op] if v.op else []
    for variable, group in reached.items():
        group = list(dict.fromkeys(group))
        shared = Counter(place for one in group for place in set(one.kinks))
        for steps, place in [place for place, n in shared.items() if n > 1][:4]:
            if (slope := whole.at_element(variable, steps, place)).verdict == "differs":
                return _differs(whole, group, [variable], slope, steps, place)
    return None


def _differs(
    whole: WholeCheck,
    kinked: Sequence[CheckedOp],
    variables: Sequence[Variable],
    slope: Projection,
    steps: Steps = (),
    place: int | None = None,
) -> Finding:
    study = whole.run.study
    suspects = [(one.op, one.kinks[0][0]) for one in kinked]
    suspects = suspects or [*dict(whole.switches(whole.direction(whole.variables, 1))).items()]
    where = f"along a random direction in {names(variables)}"
    if place is not None:
        shape = np.shape(whole.records[variables[0]][steps])
        where = (
            f"for `{variables[0].name}`{show_position([*map(int, np.unravel_index(place, shape))])}"
        )
    details = [
        f"The loss's slope {where} is {slope.numeric:.6g}, but the analytic one is "
        f"{slope.analytic:.6g}."
    ]
    originals = [study.original(v) for v in variables]
    if not suspects:
        headline = "Each op's rule is right alone, but the gradient of the whole loss is wrong."
        return Finding(
            "wrong_gradient", None, headline, details, variables=originals, mistake="unknown"
        )
    details += [f"`{op.type}` is also at a kink, in {op.source}" for op, _ in suspects[1:4]]
    details += [
        "Use an op made for the smooth function, such as fl.softplus or fl.sigmoid_cross_entropy."
    ]
    op, at = suspects[0]
    headline = (
        f"`{op.type}` is at a kink, but the loss is smooth there: the slopes that the kinked ops "
        "pick add up to a wrong gradient."
    )
    return Finding(
        "wrong_gradient",
        study.users_op(op),
        headline,
        details,
        steps or at,
        originals,
        "kinks_add_up",
    )


def check_op(op: Callable[..., Any], *samples: Any, order: int = 1, **attrs: Any) -> GradientCheck:
    """Check one op, or any function of variables, on sample inputs: for your own tests.

    Float samples are varied; integers, booleans and keyword arguments are passed as they are.
    """
    if not callable(op) or not any(as_array(x, "A sample").dtype.kind == "f" for x in samples):
        raise Error(
            "check_op takes an op, and then samples of which at least one holds floats.",
            "Write `fl.check_op(fl.tanh, [1.0, 2.0])`.",
        )
    labels = [*getattr(op, "input_names", ()), *(f"x{i}" for i in range(len(samples)))]
    with Program():
        inputs = [
            parameter(labels[i], dtype="float64", value=sample)
            if as_array(sample, f"Sample {i}").dtype.kind == "f"
            else sample
            for i, sample in enumerate(samples)
        ]
        result = op(*inputs, **attrs)
        outputs = [
            y for y in (result if isinstance(result, tuple | list) else [result]) if y.is_float
        ]
        if not outputs:
            raise Error("check_op needs an op with a float output.", "Pass floats as samples.")
        terms = [
            ops.sum(y.ravel() * ops.take(noise((101,), i), ops.arange(y.size) % 101))
            for i, y in enumerate(outputs)
        ]
    return check_gradients(ops.add_n(*terms), order=order)
