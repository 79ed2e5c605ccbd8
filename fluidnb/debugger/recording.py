"""A run's values within a memory limit, put together over time when they are asked for."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from fluidnb.debugger.noise import norm
from fluidnb.debugger.study import Run, Steps, loops_around, padding_masks, real_rows
from fluidnb.executor.lowering import Tap
from fluidnb.program import Array, Error, Shape, Variable
from fluidnb.program.dims import evaluate, names_in


class _Summary(NamedTuple):
    """What a trace keeps of an array that is past its memory limit."""

    shape: tuple[int, ...]
    norm: float


class Recording:
    def __init__(self, run: Run, memory_limit: float) -> None:
        self.run, self.study = run, run.study
        self.program = self.study.program
        variables = run.available([*self.study.variables, *self.study.gradients.values()])
        footprint = self.study.memo("footprint", lambda: _footprint(variables))
        estimate = sum(n * _elements(shape, run.fed.sizes) for shape, n in footprint.items())
        self._room = memory_limit
        if estimate <= memory_limit:
            self._records = run.record(variables)
        else:
            self._records = {v: {(): run.leaves[v]} if v in run.leaves else {} for v in variables}
            taps = {v: self._keeper(v) for v in variables if v not in run.leaves}
            run.compute([self.study.loss], taps)
        self.loss = float(self._values(self.study.loss)[()].item())

    def _keeper(self, variable: Variable) -> Tap:
        values = self._records[variable]

        def keep(steps: Steps, value: Any) -> Any:
            fits = value.nbytes <= max(self._room, 16)
            self._room -= value.nbytes * fits
            values[steps] = value if fits else _Summary(value.shape, norm(value))
            return value

        return keep

    def _held(self, variable: Variable) -> dict[Steps, Any]:
        """Arrays or summaries. What the run did not record is computed now."""
        if variable.kind == "constant":
            return {(): variable.value}
        if variable in self._records:
            return self._records[variable]
        return self._replay(variable, None)

    def _values(self, variable: Variable, only: Steps | None = None) -> dict[Steps, Any]:
        held = self._held(variable)
        values = held if only is None else {only: held[only]} if only in held else {}
        if any(isinstance(value, _Summary) for value in values.values()):
            return self._replay(variable, only)
        return values

    def _replay(self, variable: Variable, only: Steps | None) -> dict[Steps, Any]:
        values: dict[Steps, Any] = {}

        def keep(steps: Steps, value: Any) -> Any:
            return values.setdefault(steps, value) if only in (None, steps) else value

        self.run.compute([], {variable: keep})
        return values

    def _real(self, like: Variable, steps: Steps, value: Any) -> Array:
        """A copy with zeros in the rows of padding, which compute on a copy of a real row."""
        real: Array = np.array(value)
        rows = real_rows(like, steps, lambda mask, at: self._values(mask, at)[at])
        return real if rows is np.True_ else np.where(rows, real, np.zeros((), real.dtype))

    def _assembled(self, held: Variable, like: Variable, step: int | Steps | None) -> Any:
        loops = loops_around(like)
        at = () if step is None else tuple(np.atleast_1d(step).tolist())
        lengths = self._lengths(like)
        if len(at) > len(loops) or any(not -n <= t < n for t, n in zip(at, lengths, strict=False)):
            inside = f"in loops of {lengths} steps" if loops else "outside any loop"
            raise Error(f"`{like.name}` is {inside}, so it has no step {step}.")
        at = tuple(t % n for t, n in zip(at, lengths, strict=False))
        found = self._values(held, at if at and len(at) == len(loops) else None)
        # A branch's result shares its gradient with the condition's, even if it did not run.
        ran = found if held is like else self._held(like)
        values = {s: self._real(like, s, value) for s, value in found.items() if s in ran}
        if len(at) == len(loops) and (values or not loops):
            return values.get(at)
        shape = evaluate(like.shape, _Defaulting(self.run.fed.sizes))
        shape = tuple(np.max([shape, *(v.shape for v in values.values())], axis=0).astype(int))
        if len(at) == len(loops):
            return np.zeros(shape, like.dtype)
        table = np.zeros((*lengths, *shape), like.dtype)
        for s, value in values.items():
            corner: Any = (*s, *map(slice, value.shape))
            table[corner] = value
        return table[at]

    def _lengths(self, variable: Variable) -> list[int]:
        """The steps of each loop around a variable; for a while loop, the most that it took."""
        lengths, sizes, blocks = [], self.run.fed.sizes, variable.block.lineage()
        for depth, loop in enumerate(loops_around(variable)):
            if all(size in sizes for size in names_in(loop.attrs["length"])):
                lengths.append(int(evaluate(loop.attrs["length"], sizes)))
            else:  # a test runs once more than its body
                block = next(block for block in loop.blocks if block in blocks)
                lengths.append(max((s[depth] + 1 for s in self._held(block.inputs[0])), default=0))
        return lengths

    def _table(self, like: Variable, entries: dict[Steps, Any], dtype: Any) -> Array:
        table = np.zeros(self._lengths(like), dtype)
        for steps, entry in entries.items():
            table[steps] = entry
        return table

    def _norms(self, held: Variable, like: Variable) -> Array:
        # A summary counts the padding too.
        values = self._values(held) if padding_masks(like) else self._held(held)
        ran = self._held(like)
        sizes = {
            steps: value.norm
            if isinstance(value, _Summary)
            else norm(self._real(like, steps, value))
            for steps, value in values.items()
            if steps in ran
        }
        return self._table(like, sizes, np.float64)

    def _zeros_like(self, variable: Variable) -> Array:
        shape = evaluate(variable.shape, _Defaulting(self.run.fed.sizes))
        return np.zeros(
            next((v.shape for v in self._held(variable).values()), shape), variable.dtype
        )


class _Defaulting(dict[str, int]):
    """Sizes, with 0 for those that only a run decides."""

    def __contains__(self, size: object) -> bool:
        return super().__contains__(size) or getattr(size, "is_unknown", False)

    def __missing__(self, size: str) -> int:
        return 0


def _footprint(variables: list[Variable]) -> Counter[Shape]:
    """The bytes per element of each shape, with an axis for each loop."""
    footprint: Counter[Shape] = Counter()
    for v in variables:
        footprint[(*(op.attrs["length"] for op in loops_around(v)), *v.shape)] += v.dtype.itemsize
    return footprint


def _elements(shape: Shape, sizes: dict[str, int]) -> float:
    is_known = all(size in sizes for size in names_in(shape))
    return math.prod(evaluate(shape, sizes)) if is_known else math.inf
