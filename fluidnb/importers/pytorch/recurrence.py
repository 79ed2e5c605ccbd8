"""nn.RNN, nn.GRU and nn.LSTM as loops of our own ops, so that each step and gate can be seen.

PyTorch runs them as one fused call. The capture checks these loops against that call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from fluidnb import ops
from fluidnb.control_flow import recurrent
from fluidnb.importers.pytorch.replaying import Replay
from fluidnb.importers.pytorch.tensors import to_array
from fluidnb.layers.recurrence import gru_gates, lstm_gates
from fluidnb.program import Array, Variable
from fluidnb.program.declare import name_scope

_State = tuple[Variable, ...]

_CELLS: dict[Any, Callable[..., _State]] = {
    torch.rnn_tanh: lambda x, from_state, h: (ops.tanh(x + from_state).named("hidden"),),
    torch.rnn_relu: lambda x, from_state, h: (ops.relu(x + from_state).named("hidden"),),
    torch.gru: gru_gates,
    torch.lstm: lambda x, from_state, h, c: lstm_gates(x + from_state, c),
}


def is_recurrent(replay: Replay) -> bool:
    args, kwargs = replay.arguments
    return replay.function in _CELLS and len(args) == 9 and not kwargs and not replay.autocast


def batch_sizes_slot(replay: Replay) -> int | None:
    """For a PackedSequence, which input holds the number of rows at each step."""
    args = replay.arguments[0]
    return None if isinstance(args[3], bool) else int(args[1].index)


class _Packing(NamedTuple):
    real: Array  # by (time, batch), whether the row reaches that step

    def padded(self, packed: Any) -> Any:
        return ops.take(packed, np.cumsum(self.real).reshape(self.real.shape) - 1, axis=0)

    def packed(self, padded: Variable) -> Variable:
        return ops.take(padded.reshape(self.real.size, -1), np.flatnonzero(self.real), axis=0)


def build(replay: Replay, inputs: list[Variable], batch_sizes: Array | None) -> list[Variable]:
    """The call's outputs: the sequence, and then each part of the final state."""
    args = list(replay.filled(inputs)[0])
    packing, batch_first = None, False
    if batch_sizes is None:
        batch_first = args.pop()
    else:
        del args[1]
        packing = _Packing(np.arange(batch_sizes[0]) < batch_sizes[:, None])
    x, initial, weights, has_bias, layers, rate, training, bidirectional = args
    initial = list(initial) if isinstance(initial, tuple | list) else [initial]
    x = packing.padded(x) if packing else x.swapaxes(0, 1) if batch_first else x
    lengths = packing.real.sum(axis=0) if packing else None
    directions = (False, True) if bidirectional else (False,)
    each, remaining = len(weights) // (layers * len(directions)), iter(weights)
    finals: list[_State] = []
    with replay.same_draws():
        for depth in range(layers):
            if depth and training and rate:
                x = x * _dropout_mask(x, rate, packing)
            outputs = []
            for reverse in directions:
                step = partial(_step, _CELLS[replay.function], [*islice(remaining, each)], has_bias)
                start = tuple(part[len(finals)] for part in initial)
                with name_scope(f"layer{depth}" + "_reverse" * reverse):
                    output, final = recurrent(step, x, start, lengths, reverse)
                outputs.append(output)
                finals.append(final)
            x = ops.concatenate(outputs, -1) if bidirectional else outputs[0]
    x = packing.packed(x) if packing else x.swapaxes(0, 1) if batch_first else x
    return [x, *(ops.stack(parts) for parts in zip(*finals, strict=True))]


def _step(
    cell: Callable[..., _State],
    weights: list[Variable],
    has_bias: bool,
    x_t: Variable,
    state: _State,
) -> tuple[Variable, _State]:
    given: Iterator[Variable] = iter(weights)
    from_input, from_state = x_t @ next(given).T, state[0] @ next(given).T
    if has_bias:
        from_input, from_state = from_input + next(given), from_state + next(given)
    state = cell(from_input, from_state, *state)
    for projection in given:  # an LSTM with `proj_size`
        state = ((state[0] @ projection.T).named("projected"), state[1])
    return state[0], state


def _dropout_mask(x: Variable, rate: float, packing: _Packing | None) -> Any:
    """The mask that PyTorch draws next, between two layers."""
    shape: Any = (int(packing.real.sum()), x.shape[-1]) if packing else x.shape
    mask = to_array(torch.dropout(torch.ones(shape, dtype=torch.float64), rate, True))
    return packing.padded(mask) if packing else mask
