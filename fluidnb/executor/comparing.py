"""Where a device's results first part from those of NumPy on the CPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fluidnb import ops
from fluidnb.executor.devices import CPU, Device, find_device
from fluidnb.executor.executor import Executor
from fluidnb.executor.feeding import Fed, Feed, read_feed
from fluidnb.executor.lowering import Options, Tap
from fluidnb.executor.plan import Plan, needed_ops
from fluidnb.executor.runtime import LeaveToNumpy
from fluidnb.program import Array, Error, Operator, Program, Variable
from fluidnb.program.types import to_host

_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}  # by the bytes in a float


class Difference(NamedTuple):
    """Where two devices first disagree. It prints as a sentence, with the user's line."""

    variable: Variable
    steps: tuple[int, ...]  # the time index of each enclosing loop
    element: tuple[int, ...]  # the first that differs
    cpu: Array
    device: Array
    alone: bool  # whether the op differs by itself, when it is given the CPU's inputs

    @property
    def op(self) -> Operator | None:
        """The op that computes the variable."""
        return self.variable.op

    def __repr__(self) -> str:
        op = self.op
        what = (
            f"`{op.type}` ({op.source.place}, line {op.source.line})"
            if op
            else "A stored or fed value"
        )
        when = f" at step {', '.join(map(str, self.steps))}" if self.steps else ""
        if self.cpu.shape == self.device.shape:
            name = f"{self.variable.name}{[*self.element] or ''}"
            cpu, device = str(self.cpu[self.element]), str(self.device[self.element])
        else:
            name = f"the shape of {self.variable.name}"
            cpu, device = str(self.cpu.shape), str(self.device.shape)
        how = (
            "It differs even on the CPU's own inputs."
            if self.alone
            else "Each op agrees by itself, so the cause is fusion, or rounding that has grown."
        )
        return (
            f"{what} is the first to differ{when}: "
            f"{name} is {cpu} on the CPU and {device} on the device. {how}"
        )


def compare_devices(
    program: Program,
    feed: Feed | None = None,
    fetch_list: Iterable[Variable | str] | None = None,
    training: bool | None = None,
    *,
    device: str = "cuda",
    tolerance: float | None = None,
) -> Difference | None:
    """The first op on the way to the fetches whose result on `device` is not NumPy's, or None.

    `program`, `feed`, `fetch_list` and `training` are as for `Executor.run`, but nothing is
    updated. An element differs if it is off by more than `tolerance` times (1 + its array's
    largest finite magnitude): by default 1e-4 in float32 and 1e-9 in float64. With device="cpu",
    it is the compiled CPU path that is compared.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise Error(f"`tolerance` is a number from 0 up, but got {tolerance!r}.")
    Executor(device, "compiled")  # it says what is missing, if anything is
    plan = Executor(backend="numpy").plan(program, fetch_list, training)
    return _Comparison(plan, read_feed(program, feed), find_device(device), tolerance).first()


class _Comparison:
    def __init__(self, plan: Plan, fed: Fed, device: Device, tolerance: float | None) -> None:
        self.plan, self.fed, self.device, self.tolerance = plan, fed, device, tolerance
        self.stored = {v: to_host(v.stored) for v in plan.leaves if v.stored is not None}
        needed = needed_ops(plan.program, plan.fetches)
        self.outer = [op for op in needed if op.definition is not ops.update]

    def first(self) -> Difference | None:
        outputs = [v for op in self.outer for v in op.outputs]
        return self._op_by_op() or self._fused(outputs) or self._fused(self.plan.fetches)

    def _run(
        self, tested: bool, fetches: Sequence[Variable], taps: dict[Variable, Tap]
    ) -> tuple[list[Variable], list[Array]]:
        """On the device's compiled path if `tested`, and otherwise on NumPy."""
        device = self.device if tested else CPU
        options = Options(self.plan.options.training, taps=tuple(taps))
        plan = Plan(self.plan.program, fetches, options, device)
        calls = [*taps.values(), *[lambda steps, value: value] * len(plan.lowered.tracked)]
        run = partial(plan.run, self.fed, calls, self.stored)
        with device.active():
            try:
                values = run(function=plan.compiled(self.fed) if tested else None)
            except LeaveToNumpy:
                values = run()
            return [*fetches, *plan.lowered.writes], [*map(to_host, values)]

    def _op_by_op(self) -> Difference | None:
        """Each op gets the CPU's inputs, so that no rounding is carried from one to the next."""
        inner = [op for outer in self.outer for block in outer.blocks for op in block.walk()]
        variables = [v for op in (*self.outer, *inner) for v in op.outputs]
        expected: dict[tuple[Variable, tuple[int, ...]], Array] = {}
        found: dict[tuple[Variable, tuple[int, ...]], Difference | None] = {}

        def record(variable: Variable, steps: tuple[int, ...], value: Any) -> Any:
            expected[variable, steps] = np.array(value)
            return value

        def check(variable: Variable, steps: tuple[int, ...], value: Any) -> Any:
            if (wanted := expected.get((variable, steps))) is None:
                return value
            found[variable, steps] = self._difference(variable, steps, wanted, to_host(value), True)
            return self.device.xp.asarray(wanted) if wanted.shape == value.shape else value

        for tested, tap in ((False, record), (True, check)):
            self._run(tested, self.plan.fetches, {v: partial(tap, v) for v in variables})
        return next(filter(None, map(found.get, expected)), None)

    def _fused(self, fetches: Sequence[Variable]) -> Difference | None:
        variables, expected = self._run(False, fetches, {})
        triples = zip(variables, expected, self._run(True, fetches, {})[1], strict=True)
        return next(
            filter(None, (self._difference(v, (), a, b, False) for v, a, b in triples)), None
        )

    def _difference(
        self, variable: Variable, steps: tuple[int, ...], cpu: Array, device: Array, alone: bool
    ) -> Difference | None:
        if cpu.shape != device.shape:
            return Difference(variable, steps, (), cpu, device, alone)
        if cpu.dtype.kind == "f":
            tolerance = _TOLERANCES[cpu.itemsize] if self.tolerance is None else self.tolerance
            scale = 1 + float(np.abs(cpu[np.isfinite(cpu)]).max(initial=0))
            wrong = ~np.isclose(device, cpu, 0, tolerance * scale, equal_nan=True)
        else:
            wrong = cpu != device
        if not wrong.any():
            return None
        element = tuple(map(int, np.unravel_index(wrong.argmax(), cpu.shape)))
        return Difference(variable, steps, element, cpu, device, alone)
