"""Finding what a user's kernel returns, by running it on small samples."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from fluidnb.program import (
    Array,
    Attrs,
    Dim,
    DType,
    Error,
    Scratch,
    ShapeError,
    Size,
    Type,
    Variable,
)
from fluidnb.program.dims import evaluate, names_in
from fluidnb.program.source import definition_line
from fluidnb.program.types import as_array

if TYPE_CHECKING:
    from fluidnb.registry.definition import OpDef

Sizes = dict[str, int]

_PATIENCE = 0.5  # seconds


@dataclass
class Probe:
    types: list[Type] = field(default_factory=list)  # None stands for a size with no formula
    multiple: bool = False
    deterministic: bool = True
    error: Callable[[], Error] | None = None
    broken: bool = False  # it would fail on any values, not only on the samples
    runs: list[tuple[Sizes, list[Array]]] = field(default_factory=list)
    samples: list[list[Array]] = field(default_factory=list)  # the inputs of each run

    def fits(self, types: Sequence[Type]) -> bool:
        return all(
            [(evaluate(t.shape, sizes), t.dtype.kind) for t in types]
            == [(array.shape, array.dtype.kind) for array in arrays]
            for sizes, arrays in self.runs
        )


def probe(definition: OpDef, inputs: Sequence[Variable], attrs: Attrs, dtype: DType) -> Probe:
    """Run the kernel with each named size at several values, and fit formulas to the shapes."""
    names = [*dict.fromkeys(names_in((*(v.shape for v in inputs), *attrs.values())))]
    result = Probe()

    # A kernel with a shape rule may need particular values, and so may never end on the samples.
    patience = None if definition.shape_rule is None else _PATIENCE

    def run(sizes: Sizes, seed: int, fill: float | None, seconds: float | None) -> list[Array]:
        assert definition.kernel is not None
        random = np.random.default_rng(seed)
        samples = [_sample(v, sizes, random, fill) for v in inputs]
        kept = [sample.copy() for sample in samples]
        settings = {name: evaluate(value, sizes) for name, value in attrs.items()}
        with Scratch(), np.errstate(all="ignore"):
            outputs = _within(seconds, partial(definition.kernel, np, *samples, **settings))
        result.samples.append(kept)
        result.multiple = isinstance(outputs, tuple | list)
        if any(isinstance(o, Variable) for o in (outputs if result.multiple else [outputs])):
            raise AttributeError("it returned a graph variable; compute with `xp`, not `fl`")
        return [
            as_array(output, "Its result").copy()
            for output in (outputs if result.multiple else [outputs])
        ]

    def run_on_repeats(sizes: Sizes) -> list[Array]:
        """Equal, negative values expose shapes that depend on them; not every kernel takes them."""
        try:
            return run(sizes, 1, -0.25, _PATIENCE)
        except Exception:
            return run(sizes, 1, 0.25, patience)

    try:
        for seed, start in enumerate((6, 8, 13) if names else (6, 8)):
            sizes: Sizes = {name: start + (seed + 1) * i for i, name in enumerate(names)}
            found = run_on_repeats(sizes) if seed == 1 else run(sizes, seed, None, patience)
            result.runs.append((sizes, found))
        sizes, first = result.runs[0]
        pairs = zip(first, run(sizes, 0, None, patience), strict=True)
        result.deterministic = all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
        for index, array in enumerate(first):
            axes = zip(*(arrays[index].shape for _, arrays in result.runs), strict=True)
            shape = tuple(_formula(seen, inputs, result.runs) for seen in axes)
            result.types.append(Type(shape, dtype if array.dtype.kind == "f" else array.dtype))  # type: ignore[arg-type]
    except Exception as cause:
        what = cause.problem if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
        result.broken = isinstance(cause, AttributeError)
        result.error = lambda: ShapeError(
            f"The kernel of `{definition.type}` ({definition_line(definition.kernel)}) failed on "
            f"sample inputs. {what}",
            "Mend the kernel or its inputs. If it needs particular values, give its shape rule: "
            "`@fl.op(shape=lambda x: x.shape)`.",
        )
    return result


def _within(seconds: float | None, function: Callable[[], Any]) -> Any:
    """Call a function, and stop its Python code once it has run for so long."""
    if seconds is None:
        return function()
    before, end = sys.gettrace(), time.thread_time() + seconds

    def check(*_: object) -> Any:
        if time.thread_time() > end:
            raise TimeoutError(f"it did not end within {seconds} s")
        return check

    try:
        sys.settrace(check)
        return function()
    finally:
        sys.settrace(before)


def _sample(v: Variable, sizes: Sizes, random: np.random.Generator, fill: float | None) -> Any:
    """Values that most kernels accept, or `fill` everywhere."""
    if v.kind == "constant":
        return v.value
    shape = evaluate(v.shape, sizes)
    if not v.is_float:
        return np.full(shape, fill is None and v.dtype.kind == "b", v.dtype)
    values = random.uniform(0.1, 0.9, shape) if fill is None else np.full(shape, fill)
    if len(shape) > 1 and shape[-1] == shape[-2]:  # positive definite, for solves and factors
        values = (values + values.swapaxes(-1, -2)) / (2 * shape[-1] + 2) + np.eye(shape[-1])
    return np.asarray(values, v.dtype)


def _formula(
    seen: tuple[int, ...], inputs: Sequence[Variable], runs: list[tuple[Sizes, Any]]
) -> Size | None:
    if len(set(seen)) == 1:
        return seen[0]
    for candidate in _candidates(inputs):
        values = [evaluate(candidate, sizes) for sizes, _ in runs]
        if (step := values[1] - values[0]) != 0:
            scale = (seen[1] - seen[0]) // step
            offset = seen[0] - scale * values[0]
            if all(scale * value + offset == n for value, n in zip(values, seen, strict=True)):
                return candidate * scale + offset  # type: ignore[no-any-return]
    return None


def _candidates(inputs: Sequence[Variable]) -> Iterator[Any]:
    sizes = [*dict.fromkeys(s for v in inputs for s in v.shape if isinstance(s, Dim))]
    for count in (1, 2, 3):
        for group in itertools.combinations_with_replacement(sizes, count):
            yield prod(group)
            yield sum(group)
