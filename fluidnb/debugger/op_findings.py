"""Checking each op on the path alone, and putting what that shows into words."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from fluidnb.debugger import kernel_check
from fluidnb.debugger.evidence import Evidence, gather_evidence
from fluidnb.debugger.mistakes import Mistake, name_mistake
from fluidnb.debugger.op_check import OpCheck
from fluidnb.debugger.outcomes import as_fed, outcome_of
from fluidnb.debugger.probes import Probe, Subject, probes_of
from fluidnb.debugger.progress import with_progress
from fluidnb.debugger.projections import Outcome
from fluidnb.debugger.report import Element, Finding, Kind, at_step, count, show_position
from fluidnb.debugger.slopes import EPSILON, Verdict
from fluidnb.debugger.structure import input_names, inside
from fluidnb.debugger.study import Records, Run, Steps, Study, real_rows, value_at
from fluidnb.debugger.unrolled import unrolled_steps
from fluidnb.program import Array, DType, Operator, Source, Variable
from fluidnb.registry.rules import rule_in_force, rule_line

Status = Literal["verified", "kink", "unresolved", "wrong"]

_AT_KINK = Mistake("kink", "is wrong at a kink or a tie: no side of it has that slope")


@dataclass(eq=False)
class CheckedOp:
    """One op of the study, and what checking it alone gave."""

    subject: Subject
    findings: list[Finding] = field(default_factory=list)
    kinks: list[tuple[Steps, int]] = field(default_factory=list)  # some places in its output

    @property
    def op(self) -> Operator:
        return self.subject.op

    @property
    def status(self) -> Status:
        kinds = {finding.kind for finding in self.findings}
        if "wrong_gradient" in kinds:
            return "wrong"
        return "unresolved" if "unresolved" in kinds else "kink" if kinds else "verified"


def subjects_of(study: Study) -> list[Subject]:
    """Each op that a gradient reaches; and each whose user's rule is part of the loss itself."""
    grad_ops = {d.op: d.added[0] for d in study.backward.log if d.kind == "rule"}
    subjects = []
    for op in (op for op in study.ops if not op.blocks):
        inputs = [i for i, v in enumerate(op.inputs) if v in study.path]
        arrived = [v in study.gradients for v in op.outputs]
        if inputs and any(arrived) and (op.definition.differentiable or op in grad_ops):
            subjects.append(Subject(op, grad_ops.get(op), inputs, arrived))
        # As in a gradient penalty: a wrong rule there only changes the loss, so it agrees with it.
        if op.body and op.body.source and op.forward and op.forward.block.program is study.program:
            floats = [v.is_float for v in op.forward.outputs]
            subjects.append(Subject(op.forward, op, list(op.body.writes), floats))
    return subjects


def users_rule(op: Operator, grad_op: Operator | None) -> Source | None:
    """Where the rule under test is written, if a user wrote it."""
    if grad_op is None or grad_op.body is None:
        return rule_line(rule_in_force(op.definition))
    return grad_op.body.source or (op.body.source if op.body else None)


def upstream_of(study: Study, op: Operator) -> list[Variable]:
    return [study.gradients[v] for v in op.outputs if v in study.gradients]


def prepare(study: Study, probe: Probe, thorough: bool = False) -> OpCheck:
    """A check that fits the op's kernel. A user's is examined if a glance leaves any doubt."""
    op = probe.op
    check = OpCheck(probe, study.is_elementwise(op) and study.could_be_elementwise(op))
    indices = [i for i in probe.varied if probe.inputs[i].size and check.y.size]
    if study.is_users(op) and (
        thorough or any(check.glance(i) != Verdict.VERIFIED for i in indices)
    ):
        if inside(op) is None and study.could_be_elementwise(op):
            check.elementwise = all(kernel_check.acts_elementwise(check, i) for i in indices)
        found = (kernel_check.kernel_precision(check, i) for i in indices)
        if (epsilon := max((float(np.finfo(dtype).eps) for dtype in found), default=0)) > EPSILON:
            return OpCheck(probe, check.elementwise, epsilon)
    return check


def check_ops_alone(run: Run, records: Records, subjects: list[Subject]) -> list[CheckedOp]:
    blamed: dict[Hashable, str | None] = {}
    return [
        _check_alone(run, records, one, blamed) for one in with_progress(subjects, "Checking ops")
    ]


def _check_alone(
    run: Run, records: Records, subject: Subject, blamed: dict[Hashable, str | None]
) -> CheckedOp:
    checked, (op, grad_op, *_) = CheckedOp(subject), subject
    rule = run.study.memo(("rule", op, grad_op), lambda: users_rule(op, grad_op))
    if rule and not records[op.outputs[0]]:
        headline = f"`{op.type}` did not run on this feed, so its rule was not checked."
        checked.findings.append(Finding("unresolved", run.study.users_op(op), headline, rule=rule))
    said: set[tuple[str, str | None]] = set()
    for probe in probes_of(run, records, subject):
        examiner = _Examiner(run.study, records, checked, rule, prepare(run.study, probe), blamed)
        for finding in examiner.findings():
            if (finding.kind, finding.mistake) not in said:
                said.add((finding.kind, finding.mistake))
                checked.findings.append(finding)
        if checked.findings and checked.status == "wrong":
            checked.findings = [f for f in checked.findings if f.kind != "kink"]
            break
    return checked


@dataclass
class _Examiner:
    study: Study
    records: Records
    checked: CheckedOp
    rule: Source | None
    check: OpCheck
    blamed: dict[Hashable, str | None]  # the mistake of each rule that is known to be wrong

    @property
    def op(self) -> Operator:
        return self.checked.op

    def findings(self) -> Iterator[Finding]:
        op, grad_op, check = self.op, self.checked.subject.grad_op, self.check
        is_users = self.study.is_users(op)
        if is_users and not kernel_check.kernel_repeats(check):
            yield self._unrepeatable("kernel")
            return
        if self.rule and not kernel_check.rule_repeats(check):
            yield self._unrepeatable("gradient rule")
            return
        narrow = self.rule and self.study.memo(
            ("precision", op), lambda: kernel_check.rule_precision(grad_op)
        )
        if check.epsilon > EPSILON or narrow is not None:
            yield self._imprecise(narrow)
        outcomes = {}
        for index in check.probe.varied:
            outcome = outcomes[index] = outcome_of(check, index, is_users or self.rule is not None)
            if outcome.wrong and self._culprit(index) in self.blamed:
                yield self._wrong_again(index, outcome)
                return
        if any(outcome.wrong for outcome in outcomes.values()):
            yield self._wrong(outcomes)
            return
        size = self._real_upstream() if self.rule and narrow is None else 0
        if size and not kernel_check.rule_is_linear(check, size):
            yield self._finding(
                "wrong_gradient",
                f"The gradient of `{op.type}` is not in proportion to the upstream gradient.",
                "It is right for a `dy` near 1, but not for the real one, which reaches "
                f"{size:.3g}.",
                "A rule must be linear in `dy`: no clipping, and no added constant.",
                mistake="not_linear",
            )
            return
        for index, outcome in sorted(outcomes.items(), key=lambda item: not item[1].unverified):
            if outcome.unresolved:
                yield self._unresolved(index, outcome)
            if outcome.kinks.size or outcome.near_kinks.size:
                yield self._kinked(outcome)

    def _real_upstream(self) -> float:
        """The largest element of the gradient that really reached the op; 0 if none is usable."""
        arrays = [a for v in upstream_of(self.study, self.op) for a in self.records[v].values()]
        size = max((float(np.abs(array).max(initial=0)) for array in arrays), default=0.0)
        return size if 1e-200 < size < 1e200 else 0.0

    def _finding(self, kind: Kind, headline: str, *details: str, **more: Any) -> Finding:
        return Finding(
            kind, self.study.users_op(self.op), headline, details, rule=self.rule, **more
        )

    def _unrepeatable(self, part: str) -> Finding:
        return self._finding(
            "unresolved",
            f"The {part} of `{self.op.type}` is not deterministic, so it cannot be checked.",
            "It gave two results for the same inputs. Pass random numbers in as an input, or use "
            "fl.dropout, whose masks can be replayed.",
            mistake="not_deterministic",
            unverified=True,
        )

    def _imprecise(self, narrow: DType | None) -> Finding:
        if narrow is not None:
            headline = f"The gradient rule of `{self.op.type}` computes in {narrow}, a lower "
            headline += "precision than it is given."
            remedy = "Compute in the inputs' dtype."
        else:
            headline = f"The kernel of `{self.op.type}` gives a lower precision than float64."
            remedy = (
                "It casts to a narrower dtype, loses digits in a subtraction, or stops iterating "
                "early. It was checked with coarser steps."
            )
        return self._finding("unresolved", headline, remedy, mistake="low_precision")

    def _culprit(self, index: int) -> Hashable:
        return self.rule, self.op.type, index

    def _subject(self, index: int) -> str:
        what = "second derivative" if self.op.forward else "gradient"
        return f"The {what} of `{self.study.users_op(self.op).type}` for `{self._labels()[index]}`"

    def _labels(self) -> list[str]:
        names = input_names(self.op)
        return [names[i] if i < len(names) else f"input {i}" for i in range(len(self.op.inputs))]

    def _wrong_again(self, index: int, outcome: Outcome) -> Finding:
        """The rule's mistake has been named already, and naming is what takes time."""
        outcome = _first_wrong_execution(index, outcome)
        steps = outcome.check.probe.steps[0]
        if outcome.judge is not None:
            steps = gather_evidence(outcome.check, index, outcome.judge).first_steps
        return self._finding(
            "wrong_gradient",
            f"{self._subject(index)} is wrong here too{at_step(steps)}, by the same rule.",
            steps=steps,
            mistake=self.blamed[self._culprit(index)],
            variables=[self.study.original(self.op.inputs[index])],
        )

    def _wrong(self, outcomes: dict[int, Outcome]) -> Finding:
        op, labels = self.op, self._labels()
        index, *others = wrong = [i for i, outcome in outcomes.items() if outcome.wrong]
        outcome, route = self._by_output(index, _first_wrong_execution(index, outcomes[index]))
        evidence = gather_evidence(outcome.check, index, outcome.judge)
        mistake = _AT_KINK if outcome.at_kink else name_mistake(evidence, labels, others)
        self.blamed |= {self._culprit(i): mistake.name for i in wrong}
        steps, elements = evidence.first_steps, self._worst(evidence)
        when = at_step((*unrolled_steps(op), *steps))
        details = [f"It first goes wrong{when}."] * bool(when)
        details += [f"`{op.type}` is right, but differentiating it is not."] * bool(op.forward)
        right = [i for i, o in outcomes.items() if o.verified and not o.wrong]
        for verdict, inputs in (("wrong too", others), ("right", right)):
            if inputs:
                listed = ", ".join(f"`{labels[i]}`" for i in inputs[:6])
                details += [f"The gradient for {listed} is {verdict}."]
        if elements:
            on = " and stand-in inputs" * outcome.check.probe.is_stand_in
            details += [f"Worst elements, for a random upstream gradient{on}:"]
        details += [
            f"  {labels[index]}{show_position(e.position)} = {e.value:.5g}{at_step(e.steps)}: "
            f"analytic {e.analytic:.6g}, numeric {e.numeric:.6g}"
            for e in elements
        ]
        return self._finding(
            "wrong_gradient",
            f"{self._subject(index)}{route} {mistake.text}.",
            *details,
            steps=steps,
            mistake=mistake.name,
            elements=elements,
            variables=[self.study.original(op.inputs[i]) for i in wrong],
        )

    def _by_output(self, index: int, outcome: Outcome) -> tuple[Outcome, str]:
        """Narrow an op with several outputs down to one, if the others' parts are right."""
        check = outcome.check
        if not 1 < len(check.shapes) <= 8 or outcome.at_kink or self.op.forward:
            return outcome, ""
        parts = [as_fed(check.through(k), index) for k in range(len(check.shapes))]
        numbers = np.flatnonzero(check.probe.arrived)
        wrong = [(k, part) for k, part in zip(numbers, parts, strict=True) if part.wrong]
        return (
            (wrong[0][1], f", in its part from `dy[{wrong[0][0]}]`,")
            if len(wrong) == 1
            else (outcome, "")
        )

    def _worst(self, evidence: Evidence) -> list[Element]:
        """Up to three, but none in a row of padding."""
        variable = self.op.outputs[0] if evidence.by_output else self.op.inputs[evidence.index]
        elements = (
            element
            for element, position in evidence.worst()
            if (real := real_rows(variable, element.steps, partial(value_at, self.records))).all()
            or real[position[0]].all()
        )
        return [*itertools.islice(elements, 3)]

    def _unresolved(self, index: int, outcome: Outcome) -> Finding:
        share = count(outcome.unresolved, "element") if not outcome.unverified else "any element"
        variable: Variable = self.study.original(self.op.inputs[index])
        return self._finding(
            "unresolved",
            f"The gradient of `{self.op.type}` could not be verified for {share}.",
            "No step size gives a clear slope there: the op is saturated, jumps, or is at the edge "
            "of its domain.",
            "Its rule is right on ordinary values."
            if outcome.holds_elsewhere
            else "Nothing points to a wrong rule.",
            variables=[variable],
            unverified=outcome.unverified,
        )

    def _kinked(self, outcome: Outcome) -> Finding:
        places = np.union1d(outcome.kinks, outcome.near_kinks)
        self.checked.kinks += self._located(outcome.kinks)
        steps, _ = self._located(places[:1])[0]
        shown = [np.unravel_index(p, self.check.shapes[0]) for p in places[:4]] * (
            len(self.check.shapes) == 1
        )
        looped = any(self.check.probe.looped)
        where = ", ".join(dict.fromkeys(show_position(p[looped:]) for p in shown if p[looped:]))
        return self._finding(
            "kink",
            f"`{self.op.type}` is at or near a kink in {count(places.size, 'element')}"
            + (f", such as {where}." if where else "."),
            "Its rule picks a slope between the one-sided ones, which is valid.",
            steps=steps,
        )

    def _located(self, places: Array) -> list[tuple[Steps, int]]:
        """Some places in the flat output, as a step and a place in that step's first output."""
        probe = self.check.probe
        total = int(np.prod(self.check.shapes[0]))
        each = max(total // len(probe.steps), 1)
        return [
            (probe.steps[p % max(total, 1) // each], int(p % each))
            for p in places[:: places.size // 8 + 1]
        ]


def _first_wrong_execution(index: int, outcome: Outcome) -> Outcome:
    """Narrow an op in a loop down to the first step at which it is wrong."""
    while outcome.judge is None and (length := len(outcome.check.probe.steps)) > 1:
        check, middle = outcome.check, length // 2 + 1
        ranges = [(a, b) for a, b in ((0, 1), (1, middle), (middle, length)) if a < b]
        parts = (outcome_of(check.on(check.probe.part(a, b)), index, True) for a, b in ranges)
        if (first := next((part for part in parts if part.wrong), None)) is None:
            break
        outcome = first
    return outcome
