"""`trace`: every value and gradient of one run, at every step of every loop."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fluidnb.debugger.noise import norm
from fluidnb.debugger.recording import Recording
from fluidnb.debugger.report import at_step, count
from fluidnb.debugger.study import Run, Steps, loops_around, padding_masks, study_of
from fluidnb.debugger.unrolled import unrolled_steps
from fluidnb.executor.feeding import Feed
from fluidnb.executor.lowering import Tap
from fluidnb.ops.shapes import require_number
from fluidnb.program import Array, Error, Operator, Variable, hooks

MEMORY_LIMIT = 512 * 2**20


class Share(NamedTuple):
    """One use's part of a variable's gradient, summed over time."""

    op: Operator
    gradient: Array


class Stop(NamedTuple):
    """Where a breakpoint hit: a variable's value or, going backward, its gradient."""

    op: Operator
    variable: Variable
    steps: Steps
    backward: bool
    value: Array

    @property
    def step(self) -> int | None:
        steps = (*unrolled_steps(self.op), *self.steps)
        return steps[0] if steps else None

    def __repr__(self) -> str:
        what = f"the {'gradient' if self.backward else 'value'} of `{self.variable.name}`"
        when = at_step((*unrolled_steps(self.op), *self.steps))
        return f"<Stop: {what}{when}, from `{self.op.type}` in {self.op.source}>"


class Trace(Recording):
    """What `trace` recorded of one run, forward and backward. Print it for a table of norms.

    Each method takes a variable or its name. One that is made inside loops has a leading axis for
    each loop; `step` picks one time index, or a tuple of them for nested loops.

    Attributes:
        loss: The loss's value.
        program: A copy of the ops that the loss needs, under the same names, with their grad ops.
    """

    def value(self, variable: Variable | str, step: int | Steps | None = None) -> Any:
        """A variable's value; for one made in a loop, stacked over time or at the given step.

        Padding and steps that did not run hold zeros. It is None if it was never computed.
        """
        own = self.study.find(variable)
        return self._assembled(own, own, step)

    def grad(self, variable: Variable | str, step: int | Steps | None = None) -> Any:
        """The loss's gradient for a variable, like `value`; None if no path leads to the loss."""
        own = self.study.find(variable)
        gradient = self.study.gradients.get(own)
        return None if gradient is None else self._assembled(gradient, own, step)

    def ran(self, variable: Variable | str) -> Array:
        """Whether the variable was computed at each step, with an axis for each loop around it."""
        own = self.study.find(variable)
        return self._table(own, dict.fromkeys(self._held(own), np.True_), np.bool_)

    def mask(self, variable: Variable | str) -> Array | None:
        """In a loop with lengths, which rows are real at each step; otherwise None."""
        active = padding_masks(self.study.find(variable))
        return self._assembled(active[-1], active[-1], None) if active else None

    def norms(self, variable: Variable | str) -> Array:
        """The norm of the variable's value at each step, from the summaries where need be."""
        own = self.study.find(variable)
        return self._norms(own, own)

    def grad_norms(self, variable: Variable | str) -> Array | None:
        """The norm of the variable's gradient at each step."""
        own = self.study.find(variable)
        gradient = self.study.gradients.get(own)
        return None if gradient is None else self._norms(gradient, own)

    def grad_by_use(self, variable: Variable | str) -> list[Share]:
        """A variable's gradient, split among the ops that read it, in program order."""
        own = self.study.find(variable)
        uses = self._uses(own)
        totals: dict[Operator, Any] = dict.fromkeys(reversed(uses.values()), 0)

        def add(use: Operator, steps: Steps, share: Array) -> None:
            totals[use] = totals[use] + share

        self._visit_shares(uses, add)
        zeros = self._zeros_like(own)
        # A loop or a condition also passes a gradient to what it takes in, or returns as it is.
        for use, _ in self.study.backward.contributions.get(own, ()):
            if use is not None and use.blocks and _passes_through(use, own):
                whole = self.grad(own).sum(axis=tuple(range(len(loops_around(own)))))
                totals[use] = whole - sum(totals.values())
                break
        return [Share(self.study.users_op(op), zeros + total) for op, total in totals.items()]

    def grad_by_step(self, variable: Variable | str, norms: bool = False) -> Array:
        """Each time step's share of the gradient of a weight that loops read; or just its norm.

        Uses outside loops are left out; `grad_by_use` has those.
        """
        own = self.study.find(variable)
        depth = len(loops_around(own))
        uses = {g: op for g, op in self._uses(own).items() if len(loops_around(g)) > depth}
        if not uses:
            raise Error(f"No loop passes a gradient to `{own.name}`.", "Use `grad_by_use`.")
        loops = {loops_around(op.outputs[0])[depth] for op in uses.values()}
        totals: dict[int, Any] = {}

        def add(use: Operator, steps: Steps, share: Array) -> None:
            if norms and len(loops) == 1 and totals and steps[depth] not in totals:
                last = next(reversed(totals))  # that step is complete: let its array go
                totals[last] = np.float64(norm(totals[last]))
            totals[steps[depth]] = totals.get(steps[depth], 0) + share

        self._visit_shares(uses, add)
        length = max(self._lengths(op.outputs[0])[depth] for op in uses.values())
        if norms:
            return np.array([norm(np.asarray(totals.get(t, 0.0))) for t in range(length)])
        zeros = self._zeros_like(own)
        return np.array([totals.get(t, zeros) for t in range(length)]).reshape(-1, *zeros.shape)

    def stops(
        self,
        op: Operator | Variable | str | None = None,
        step: int | None = None,
        when: Callable[[Array], Any] | None = None,
        backward: bool | None = None,
    ) -> Iterator[Stop]:
        """The hits of a breakpoint, in the order of execution: forward, then backward.

        `op` is an op, its type, or a variable that it makes. `when(array)` tests each value and
        gradient, and hits if any element of its answer is true. `backward` picks one direction.
        """
        if when is not None and not callable(when):
            raise Error(
                f"`when` is a function of an array, but got {when!r}.", "Try `when=np.isnan`."
            )
        study, events = self.study, []
        for variable in self._selected(op):
            for is_backward in (False, True) if backward is None else (backward,):
                held = study.gradients.get(variable) if is_backward else variable
                for steps in self._records[held] if held is not None else ():
                    when_run = (*unrolled_steps(variable.op), *steps)[:1]
                    if steps in self._records[variable] and (step is None or when_run == (step,)):
                        events.append((study.moment(held, steps), variable, held, steps))  # type: ignore[arg-type]
        # Gradients that are one variable arrive from the loss's side first.
        events.reverse()
        for _, variable, held, steps in sorted(events, key=lambda event: event[0]):
            value = self._real(variable, steps, self._values(held, steps)[steps])  # type: ignore[arg-type]
            if when is None or np.any(when(value)):
                assert variable.op is not None
                maker = study.users_op(variable.op)
                yield Stop(maker, study.original(variable), steps, held is not variable, value)

    def breakpoint(
        self,
        op: Operator | Variable | str | None = None,
        step: int | None = None,
        when: Callable[[Array], Any] | None = None,
        backward: bool | None = None,
    ) -> Stop | None:
        """The first of `stops(op, step, when, backward)`, or None."""
        return next(self.stops(op, step, when, backward), None)

    def profile(self) -> dict[Operator, tuple[float, int]]:
        """Seconds and output bytes for each op of `.program`, unfused and over all its steps."""
        seconds: Counter[Operator] = Counter()
        sizes: Counter[Operator] = Counter()
        clock = [0.0]

        def timer(op: Operator) -> Tap:
            def tick(steps: Steps, value: Any) -> Any:
                seconds[op] += time.perf_counter() - clock[0]  # type: ignore[assignment]
                sizes[op] += value.nbytes
                clock[0] = time.perf_counter()
                return value

            return tick

        taps = {v: timer(op) for op in self.program.blocks[0].walk() for v in op.outputs}
        self.run.plan([self.study.loss], taps)
        clock[0] = time.perf_counter()
        self.run.compute([self.study.loss], taps)
        return {op: (seconds[op], sizes[op]) for op in seconds}

    def _selected(self, op: Operator | Variable | str | None) -> list[Variable]:
        study = self.study
        if isinstance(op, Operator):
            return [v for v in map(self.study.find, op.outputs) if v in self._records]
        chosen = [o for o in study.ops if op is None or (isinstance(op, str) and o.type == op)]
        if chosen or op is None:
            return [v for o in chosen for v in o.outputs if v in self._records]
        variable = self.study.find(op)
        if variable.op is None or variable not in self._records:
            raise Error(f"`{variable.name}` is not made by an op that the loss needs.")
        return [variable]

    def _uses(self, variable: Variable) -> dict[Variable, Operator]:
        """Each plain op's contribution to a gradient."""
        if len({value.shape for value in self._held(variable).values()}) > 1:
            raise Error(
                f"`{variable.name}` changes size from step to step, so its gradients have no sum."
            )
        contributions = self.study.backward.contributions.get(variable, ())
        return {share: use for use, share in contributions if use is not None and not use.blocks}

    def _visit_shares(self, uses: dict[Variable, Operator], visit: Callable[..., None]) -> None:
        def tap(use: Operator) -> Tap:
            return lambda steps, value: (visit(use, steps, value), value)[1]  # type: ignore[func-returns-value]

        self.run.compute([self.study.loss], {gradient: tap(use) for gradient, use in uses.items()})

    def __str__(self) -> str:
        study = self.study
        rows = [("variable", "type", "steps", "norm", "gradient norm")]
        listed = [v for v in study.variables if v in self._records and v.origin is None]
        listed = [v for v in listed if v.kind != "state" or v in study.users]
        for variable in listed:
            gradient = self.grad_norms(variable)
            steps = str(len(self._records[variable])) if loops_around(variable) else ""
            size = "none" if gradient is None else f"{norm(gradient):.4g}"
            name, value = variable.name, f"{norm(self.norms(variable)):.4g}"
            rows.append((name, str(variable.type), steps, value, size))
            if len(rows) > 60:
                break
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        more = len(listed) - len(rows) + 1
        lines += [f"And {count(more, 'more variable')}."] * (more > 0)
        return "\n".join([f"Trace of `{study.loss.name}` = {self.loss:.6g}", *lines])

    __repr__ = __str__

    def _ipython_display_(self) -> None:
        hooks.views().show(self)


def _passes_through(op: Operator, variable: Variable) -> bool:
    taken = op.inputs[: len(op.blocks[-1].inputs)]
    return variable in {*taken, *(v for block in op.blocks for v in block.outputs)}


def trace(
    loss: Variable,
    feed: Feed | None = None,
    *,
    training: bool = True,
    memory_limit: float = MEMORY_LIMIT,
) -> Trace:
    """Run forward and backward once, and keep every value and gradient at every time step.

    The program, its parameters and its random state do not change.

    Args:
        loss: A float variable with one element.
        feed: An array for each data name, as for `Executor.run`.
        training: Whether dropout and batch norm run as in the next training step.
        memory_limit: The bytes of values to keep. Past that it keeps each array's norm, and
            computes the array again when you ask for it.
    """
    require_number("memory_limit", memory_limit, 0)
    study = study_of(loss, "trace", everything=True)
    return Trace(Run(study, feed, training, double=False), memory_limit)
