"""A wrong rule, in words: for which input, from which step, and what the mistake looks like."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from fluidnb.debugger.check.evidence import Evidence, gather_evidence
from fluidnb.debugger.check.mistakes import name_mistake
from fluidnb.debugger.check.outcomes import as_fed, outcome_of
from fluidnb.debugger.check.projections import Outcome
from fluidnb.debugger.check.subjects import Subject
from fluidnb.debugger.report import Element, Finding, Mistake, at_step, show_position
from fluidnb.debugger.structure import input_names
from fluidnb.debugger.study import Records, Study, real_rows, value_at
from fluidnb.debugger.unrolled import unrolled_steps
from fluidnb.program import Operator

_AT_KINK = Mistake("kink", "is wrong at a kink or a tie: no side of it has that slope")


class Blame:
    """Naming a mistake is what takes time, so it is done once for each rule and input."""

    def __init__(self, study: Study, records: Records) -> None:
        self.study, self.records = study, records
        self._named: dict[Hashable, str] = {}

    def has_named(self, subject: Subject, index: int) -> bool:
        return (subject.rule, subject.op.type, index) in self._named

    def again(self, subject: Subject, index: int, outcome: Outcome) -> Finding:
        outcome = _first_wrong_execution(index, outcome)
        steps = outcome.check.probe.steps[0]
        if outcome.judge is not None:
            steps = gather_evidence(outcome.check, index, outcome.judge).first_steps
        text = f" is wrong here too{at_step(steps)}, by the same rule"
        mistake = self._named[subject.rule, subject.op.type, index]
        return self._finding(subject, [index], text, steps=steps, mistake=mistake)

    def explain(self, subject: Subject, outcomes: dict[int, Outcome]) -> Finding:
        op, labels = subject.op, _labels(subject.op)
        index, *others = wrong = [i for i, outcome in outcomes.items() if outcome.wrong]
        outcome, part = _by_output(index, _first_wrong_execution(index, outcomes[index]))
        evidence = gather_evidence(outcome.check, index, outcome.judge)
        mistake, *slips = [_AT_KINK] if outcome.at_kink else name_mistake(evidence, labels, others)
        steps, elements = evidence.first_steps, self._worst(op, evidence)
        details = [f"It {slip.text}." for slip in slips]
        self._named |= {(subject.rule, op.type, i): mistake.name for i in wrong}
        if when := at_step((*unrolled_steps(op), *steps)):
            details.append(f"It first goes wrong{when}.")
        if op.forward:
            details.append(f"`{op.type}` is right, but differentiating it is not.")
        right = [i for i, other in outcomes.items() if other.verified and not other.wrong]
        for verdict, inputs in (("wrong too", others), ("right", right)):
            if listed := ", ".join(f"`{labels[i]}`" for i in inputs[:6]):
                details.append(f"The gradient for {listed} is {verdict}.")
        if elements:
            on = " and stand-in inputs" * outcome.check.probe.is_stand_in
            details.append(f"Worst elements, for a random upstream gradient{on}:")
        details += [
            f"  {labels[index]}{show_position(e.position)} = {e.value:.5g}{at_step(e.steps)}: "
            f"analytic {e.analytic:.6g}, numeric {e.numeric:.6g}"
            for e in elements
        ]
        more = {"details": details, "steps": steps, "mistake": mistake.name, "elements": elements}
        return self._finding(subject, wrong, f"{part} {mistake.text}", **more)

    def _finding(self, subject: Subject, wrong: list[int], text: str, **more: Any) -> Finding:
        op, culprit = subject.op, self.study.users_op(subject.op)
        what = "second derivative" if op.forward else "gradient"
        headline = f"The {what} of `{culprit.type}` for `{_labels(op)[wrong[0]]}`{text}."
        variables = [self.study.original(op.inputs[i]) for i in wrong]
        return Finding(
            "wrong_gradient", culprit, headline, variables=variables, rule=subject.rule, **more
        )

    def _worst(self, op: Operator, evidence: Evidence) -> list[Element]:
        """Up to three, but none in a row of padding."""
        variable = op.outputs[0] if evidence.by_output else op.inputs[evidence.index]

        def is_real(element: Element, position: tuple[int, ...]) -> bool:
            rows = real_rows(variable, element.steps, partial(value_at, self.records))
            return bool(rows.all() or rows[position[0]].all())

        real = (element for element, position in evidence.worst() if is_real(element, position))
        return [*itertools.islice(real, 3)]


def _labels(op: Operator) -> list[str]:
    names = input_names(op)
    return [names[i] if i < len(names) else f"input {i}" for i in range(len(op.inputs))]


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


def _by_output(index: int, outcome: Outcome) -> tuple[Outcome, str]:
    """Narrow an op with several outputs down to one, if the others' parts are right."""
    check = outcome.check
    if 1 < len(check.shapes) <= 8 and not outcome.at_kink and not check.probe.op.forward:
        numbers = np.flatnonzero(check.probe.arrived)
        parts = {k: as_fed(check.through(place), index) for place, k in enumerate(numbers)}
        if len(wrong := [k for k in parts if parts[k].wrong]) == 1:
            return parts[wrong[0]], f", in its part from `dy[{wrong[0]}]`,"
    return outcome, ""
