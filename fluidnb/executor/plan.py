"""A plan: what some fetches need, lowered and compiled once, then run on any feed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluidnb.executor.codegen import Function
from fluidnb.executor.devices import CPU, Device
from fluidnb.executor.feeding import Fed, data_of
from fluidnb.executor.lowering import Options, Tap, lower
from fluidnb.program import Error, FeedError, Operator, Program, RunError, Variable
from fluidnb.program.dims import evaluate, names_in
from fluidnb.program.liveness import live_ops
from fluidnb.registry.definition import Epoch
from fluidnb.registry.rules import require_fresh


def needed_ops(program: Program, variables: Sequence[Variable]) -> list[Operator]:
    """The top-level ops that compute these variables; an inner one needs its whole loop."""
    top = program.blocks[0]
    inner = {v.block for v in variables} - {top}
    owners = {owner for block in inner if (owner := block.lineage()[-2].owner)}
    roots = [*variables, *(v for op in owners for v in (*op.inputs, *op.outputs))]
    needed = owners.union(live_ops(top.ops, roots))
    return [op for op in top.ops if op in needed]


class Plan:
    def __init__(
        self, program: Program, fetches: Sequence[Variable], options: Options, device: Device = CPU
    ) -> None:
        self.program, self.device = program, device
        needed = needed_ops(program, [*fetches, *options.taps])
        inner = [op for outer in needed for block in outer.blocks for op in block.walk()]
        self._passes = {op.backward for op in (*needed, *inner) if op.backward is not None}
        self._checked_at = -1
        self.require_fresh()
        self.lowered = lower(program, needed, fetches, options)
        block = self.lowered.block
        with device.active():
            self.function = Function(block, device.xp)
        self.leaves = [v.origin for v in block.inputs if v.origin is not None]
        self._dtypes = [v.dtype for v in block.inputs] if options.double else None
        lowered_ops = list(block.walk())
        self.is_random = any(
            op.definition.primitive and op.definition.is_random for op in lowered_ops
        )
        self._sizes = [*dict.fromkeys(names_in(self.function.settings))]
        self._settings: tuple[dict[str, int] | None, Any] = (None, ())

    def require_fresh(self) -> None:
        if self._checked_at != (epoch := Epoch.value):
            for backward in self._passes:
                require_fresh(backward)
            self._checked_at = epoch

    def run(
        self,
        fed: Fed,
        taps: Sequence[Tap] = (),
        stored: Mapping[Variable, Any] | None = None,
        number: int | None = None,
    ) -> list[Any]:
        """The fetches, then the writes, on the device. `stored` stands in for any leaves' values.

        `number` picks the run whose random numbers to draw; the default is the program's next.
        The results may be views of each other and of the inputs, unless `is_private` says not.
        """
        device = self.device
        inputs = []
        for leaf in self.leaves:
            if stored and leaf in stored:
                inputs.append(stored[leaf])
            elif leaf.kind != "data":
                inputs.append(device.resident(leaf))
            elif leaf in fed.arrays:
                inputs.append(device.xp.asarray(fed.arrays[leaf]))
            else:
                raise self._missing_feed(fed)
        if self._dtypes is not None:
            inputs = [a.astype(t, copy=False) for a, t in zip(inputs, self._dtypes, strict=True)]
        sizes, settings = self._settings
        if sizes != fed.sizes:
            self._require_sizes(fed)
            _, settings = self._settings = fed.sizes, evaluate(self.function.settings, fed.sizes)
        counter = self.program.seed, self.program.runs if number is None else number
        try:
            with np.errstate(all="ignore"):
                return self.function.run(inputs, dict(fed.sizes), settings, counter, taps)  # type: ignore[no-any-return]
        except Exception as cause:
            op, steps = self.function.locate(cause.__traceback__)
            if op is None:
                raise
            raise _run_error(op, steps, cause) from cause

    def is_private(self, place: int) -> bool:
        return self.function.memory.is_private(self.lowered.block.outputs[place])

    def _missing_feed(self, fed: Fed) -> FeedError:
        missing = [v for v in self.leaves if v.kind == "data" and v not in fed.arrays]
        names = ", ".join(f"`{v.name}`" for v in missing)
        return FeedError(
            f"The fetches need data that the feed lacks: {names}.",
            f'Add it to the feed: `feed={{"{missing[0].name}": ...}}`.',
            offenders=missing,
        )

    def _require_sizes(self, fed: Fed) -> None:
        for size in self._sizes:
            if size not in fed.sizes:
                holders = [f"`{v.name}`" for v in data_of(self.program) if size in v.shape]
                raise FeedError(
                    f"The fetches need the size `{size}`, but no data in the feed has it.",
                    f"Feed {' or '.join(holders)}."
                    if holders
                    else "Check its spelling: a size's name must appear in some fl.data.",
                )


def _run_error(op: Operator, steps: Sequence[int], cause: Exception) -> RunError:
    when = f" at step {', '.join(map(str, steps))}" if steps else ""
    if isinstance(cause, Error):
        problem, remedy = cause.problem, cause.remedy
    elif isinstance(cause, IndexError):
        problem, remedy = str(cause), "Check the indices or labels that reach this op."
    elif isinstance(cause, MemoryError):
        problem, remedy = f"out of memory. {cause}", "Feed a smaller batch or shorter sequences."
    else:
        problem, remedy = f"{type(cause).__name__}: {cause}", "Check the values that reach this op."
    return RunError(
        f"`{op.type}` failed{when}: {problem.rstrip('. ')}.",
        remedy,
        offenders=[v for v in op.inputs[:4] if v.kind != "constant"],
        source=op.source,
    )
