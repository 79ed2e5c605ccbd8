"""Inside a step with `lengths`, the ops that could let a padded row reach a real one.

A padded row computes on a copy of the longest row. So what it reads from outside the step, row
by row, must be that row's too, and a statistic over the batch must leave the copies out.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fluidnb import ops
from fluidnb.control_flow.padding import Padding, by_row, skip_padding
from fluidnb.ops.shapes import axes_of, product
from fluidnb.program import Attrs, Variable
from fluidnb.registry import OpDef, builtin_ops
from fluidnb.registry.applying import apply

# What a padded row counts as, for it not to count.
_NEUTRAL = dict.fromkeys(("reduce_sum", "cumsum", "norm"), 0.0)
_NEUTRAL |= dict.fromkeys(("prod", "cumprod"), 1)
_NEUTRAL |= dict.fromkeys(("logsumexp", "softmax", "log_softmax"), -math.inf)
_MOMENTS = ("mean", "var", "std")
_MADE_OF_THOSE = ("standardize", "layer_norm", "rms_norm", "normalize")

# The ops that pair their inputs' rows. A matrix product does too, but it is finite on finite rows.
_PAIRING = {name for name, definition in builtin_ops.items() if definition.elementwise}
_PAIRING |= {"concatenate", "masked_softmax", "logaddexp", "prelu", "sum"}
_PAIRING |= {name for name, op in ops.PUBLIC.items() if op.__module__ == "fluidnb.ops.losses"}


class RealRows:
    """Adds the ops of a padded step, as its program's `intercept`."""

    def __init__(self, padding: Padding, arguments: Iterable[Variable]) -> None:
        self._padding, self._batch = padding, padding.batch
        self._program = padding.mask.program
        self._outer = self._program.intercept  # that of a padded loop around this one
        self._rows = set(arguments)  # the step's values that have the batch on axis 0

    def __call__(self, definition: OpDef, inputs: Sequence[Variable], attrs: Attrs) -> Any:
        type = definition.type if definition.builtin else None
        is_statistic = type in (*_NEUTRAL, *_MOMENTS, *_MADE_OF_THOSE) and inputs[0] in self._rows
        crosses_rows = is_statistic and 0 in axes_of(attrs["axis"], inputs[0].ndim)
        if crosses_rows and type in _MADE_OF_THOSE and definition.kernel:
            return definition.kernel(ops, *inputs, **attrs)
        with self._program.building(intercept=self._outer):
            if crosses_rows:
                result = self._statistic(definition, inputs[0], attrs)
            else:
                result = apply(definition, self._aligned(type, inputs, attrs), attrs)
            for y in result if isinstance(result, tuple) else [result]:
                if any(self._keeps_rows(type, x, y) for x in inputs if x in self._rows):
                    self._rows.add(y)
            # `outer[t, row]` reads padding, and a softmax over the batch leaves zeros there.
            looks_up = type in ("gather", "take_along_axis") and inputs[0] not in self._rows
            if (
                crosses_rows or (looks_up and self._batch in inputs[0].shape)
            ) and result in self._rows:
                result = self._filled(result)
        return result

    def _keeps_rows(self, type: str | None, x: Variable, y: Variable) -> bool:
        """A batch that is a number may equal another size, so its place alone does not tell."""
        is_plain = x.shape.count(self._batch) == y.shape.count(self._batch) == 1
        keeps_axes = x.ndim == y.ndim and type not in ("transpose", "einsum")
        return y.shape[:1] == (self._batch,) and (is_plain or keeps_axes)

    def _filled(self, x: Variable) -> Variable:
        filled = skip_padding(x, self._padding.active, self._padding.longest)
        self._rows.add(filled)
        return filled

    def _aligned(
        self, type: str | None, inputs: Sequence[Variable], attrs: Attrs
    ) -> list[Variable]:
        """The inputs, where those that pair their rows with the step's have the copies too."""
        if type == "batch_norm":
            is_batch = inputs[0].shape[:1] == (self._batch,) and attrs["axis"] != 0
            return [*inputs, *[self._padding.active] * is_batch]
        if type not in _PAIRING or (type == "concatenate" and attrs["axis"] % inputs[0].ndim == 0):
            return list(inputs)
        rank = max(v.ndim for v in inputs)
        paired = [v for v in inputs if v.ndim == rank and v.shape[:1] == (self._batch,)]
        outer = set() if self._rows.isdisjoint(paired) else set(paired) - self._rows
        return [self._filled(v) if v in outer else v for v in inputs]

    def _statistic(self, definition: OpDef, x: Variable, attrs: Attrs) -> Any:
        real = by_row(self._padding.active, x)
        if definition.type in _NEUTRAL:
            neutral = ops.constant(_NEUTRAL[definition.type], x.dtype)
            return apply(definition, [ops.where(real, x, neutral)], attrs)
        axes = axes_of(attrs["axis"], x.ndim)
        count = ops.sum(self._padding.active) * product(x.shape[i] for i in axes if i)
        if definition is ops.mean:
            return ops.sum(ops.where(real, x, 0), axes, attrs["keepdims"]) / count
        gaps = ops.where(real, x - ops.sum(ops.where(real, x, 0), axes, True) / count, 0)
        freedom = ops.maximum(count - attrs["ddof"], 0).astype(x.dtype)
        if definition is ops.std:
            return ops.norm(gaps, None, axes, attrs["keepdims"]) / ops.sqrt(freedom)
        return ops.sum(gaps * gaps, axes, attrs["keepdims"]) / freedom
