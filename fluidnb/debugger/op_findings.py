"""Checking each op on the path alone, and putting what that shows into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from fluidnb.debugger import kernel_check
from fluidnb.debugger.mistakes import gather_evidence, name_mistake
from fluidnb.debugger.op_check import OpCheck, Outcome
from fluidnb.debugger.probes import Probe, Subject, probes_of
from fluidnb.debugger.report import Finding, Kind, at_step, count, show_position
from fluidnb.debugger.structure import inside, is_elementwise, is_users
from fluidnb.debugger.study import Records, Run, Steps, Study
from fluidnb.debugger.unrolled import unrolled_steps
from fluidnb.program import Array, Operator, Source, Variable
from fluidnb.registry.rules import rule_in_force, rule_line

Status = Literal["verified", "kink", "unresolved", "wrong"]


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


def prepare(study: Study, probe: Probe) -> tuple[OpCheck, np.dtype]:
    """A check that fits the op's kernel, and the float type that the kernel computes in."""
    op = probe.op
    check = OpCheck(probe, study.memo(("elementwise", op), lambda: is_elementwise(op)))
    if not check.y.size or not study.memo(("users", op), lambda: is_users(op)):
        return check, np.dtype("float64")
    indices = [i for i in probe.varied if probe.inputs[i].size]
    if inside(op) is None:
        check.elementwise = all(kernel_check.acts_elementwise(check, i) for i in indices)
    found = [kernel_check.kernel_precision(check, i) for i in indices]
    precision = min(found, key=lambda dtype: dtype.itemsize, default=np.dtype("float64"))
    check.epsilon = float(np.finfo(precision).eps)
    return check, precision


def check_op_alone(run: Run, records: Records, subject: Subject) -> CheckedOp:
    checked, (op, grad_op, *_) = CheckedOp(subject), subject
    if not records[op.outputs[0]] and (rule := users_rule(op, grad_op)):
        headline = f"`{op.type}` did not run on this feed, so its rule was not checked."
        checked.findings.append(Finding("unresolved", run.study.users_op(op), headline, rule=rule))
    said: set[tuple[str, str | None]] = set()
    for probe in probes_of(run, records, subject):
        for finding in _Describer(run.study, records, checked, probe).findings():
            if (finding.kind, finding.mistake) not in said:
                said.add((finding.kind, finding.mistake))
                checked.findings.append(finding)
        if checked.status == "wrong":
            checked.findings = [f for f in checked.findings if f.kind != "kink"]
            break
    return checked


class _Describer:
    def __init__(self, study: Study, records: Records, checked: CheckedOp, probe: Probe) -> None:
        self.study, self.records, self.checked, self.op = study, records, checked, checked.op
        self.check, self.precision = prepare(study, probe)

    def findings(self) -> Iterator[Finding]:
        op, grad_op, check = self.op, self.checked.subject.grad_op, self.check
        if self.study.memo(("users", op), lambda: is_users(op)) and not kernel_check.kernel_repeats(
            check
        ):
            yield self._unrepeatable("kernel")
            return
        if self._rule and not kernel_check.rule_repeats(check):
            yield self._unrepeatable("gradient rule")
            return
        narrow = self.study.memo(("precision", op), lambda: kernel_check.rule_precision(grad_op))
        if self.precision != np.float64 or narrow is not None:
            yield self._imprecise(narrow)
        outcomes = {i: check.outcome(i, wary=self._rule is not None) for i in check.probe.varied}
        if wrong := [i for i, outcome in outcomes.items() if outcome.wrong]:
            yield self._wrong(wrong, outcomes)
            return
        size = self._real_upstream() if self._rule and narrow is None else 0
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
        for index, outcome in sorted(outcomes.items(), key=lambda item: item[1].verified > 0):
            if outcome.unresolved:
                yield self._unresolved(index, outcome)
            if outcome.kinks.size or outcome.near_kinks.size:
                yield self._kinked(outcome)

    def _real_upstream(self) -> float:
        """The largest element of the gradient that really reached the op; 0 if none is usable."""
        arrays = [a for v in upstream_of(self.study, self.op) for a in self.records[v].values()]
        size = max((float(np.abs(array).max(initial=0)) for array in arrays), default=0.0)
        return size if 1e-200 < size < 1e200 else 0.0

    @property
    def _rule(self) -> Source | None:
        return users_rule(self.op, self.checked.subject.grad_op)

    def _finding(self, kind: Kind, headline: str, *details: str, **more: Any) -> Finding:
        return Finding(
            kind, self.study.users_op(self.op), headline, details, rule=self._rule, **more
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

    def _imprecise(self, narrow: np.dtype | None) -> Finding:
        part, dtype = ("kernel", self.precision) if narrow is None else ("gradient rule", narrow)
        return self._finding(
            "unresolved",
            f"The {part} of `{self.op.type}` computes in {dtype}, a lower precision than it "
            "is given.",
            "Compute in the inputs' dtype."
            + " It was checked with coarser steps." * (narrow is None),
            mistake="low_precision",
        )

    def _labels(self) -> list[str]:
        names = self.op.definition.current.input_names
        return [names[i] if i < len(names) else f"input {i}" for i in range(len(self.op.inputs))]

    def _wrong(self, wrong: list[int], outcomes: dict[int, Outcome]) -> Finding:
        op, labels, index = self.op, self._labels(), wrong[0]
        check, outcome = self.check, outcomes[index]
        if outcome.judge is None:
            check, outcome = _first_wrong_execution(check, index, outcome)
        evidence = gather_evidence(check, index, outcome.judge)
        if not evidence.wrong.any() and not outcome.at_kink:  # it showed only on ordinary values
            moderate = check.on(check.moderated())
            evidence = gather_evidence(moderate, index, moderate.outcome(index).judge)
        mistake, elements = name_mistake(evidence, outcome, labels, wrong[1:]), evidence.worst()
        steps = evidence.locate(evidence.places[evidence.wrong.argmax()])[0]
        subject = "second derivative" if op.forward else "gradient"
        name = self.study.users_op(op).type
        headline = f"The {subject} of `{name}` for `{labels[index]}` {mistake.text}."
        when = at_step((*unrolled_steps(op), *steps))
        details = [f"It first goes wrong{when}."] * bool(when)
        details += [f"`{op.type}` is right, but differentiating it is not."] * bool(op.forward)
        details += [f"The gradient for `{labels[i]}` is wrong too." for i in wrong[1:4]]
        details += ["Worst elements, for a random upstream gradient:"] * bool(elements)
        details += [
            f"  {labels[index]}{show_position(e.position)} = {e.value:.5g}{at_step(e.steps)}: "
            f"analytic {e.analytic:.6g}, numeric {e.numeric:.6g}"
            for e in elements
        ]
        variables = [self.study.original(op.inputs[i]) for i in wrong]
        more = {"mistake": mistake.name, "elements": elements, "variables": variables}
        return self._finding("wrong_gradient", headline, *details, steps=steps, **more)

    def _unresolved(self, index: int, outcome: Outcome) -> Finding:
        share = count(outcome.unresolved, "element") if outcome.verified else "any element"
        variable: Variable = self.study.original(self.op.inputs[index])
        return self._finding(
            "unresolved",
            f"The gradient of `{self.op.type}` could not be verified for {share}.",
            "No step size gives a clear slope there: the op is saturated, jumps, or is at the edge "
            "of its domain. Nothing points to a wrong rule.",
            variables=[variable],
            unverified=not outcome.verified,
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


def _first_wrong_execution(check: OpCheck, index: int, outcome: Outcome) -> tuple[OpCheck, Outcome]:
    """Narrow an op in a loop down to the first step at which it is wrong."""
    while len(check.probe.steps) > 1:
        length = len(check.probe.steps)
        for start, stop in ((0, 1), (1, length // 2 + 1), (length // 2 + 1, length)):
            if start < stop:
                part = check.on(check.probe.part(start, stop))
                if (found := part.outcome(index)).wrong:
                    check, outcome = part, found
                    break
        else:
            break
    return check, outcome
