"""A run of writes such as `out[t] = h`, as one call.

Each write on its own would be a new version of the whole array, and a trace keeps every version.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fluidnb.importers.pytorch.replaying import Replay, Slot
from fluidnb.importers.pytorch.tape import Call, Value


def with_fills_joined(calls: Sequence[Call], loss: Value) -> list[Call]:
    uses = Counter([loss, *(value for call in calls for value in call.inputs)])
    runs: dict[Value, list[Call]] = {}  # by what the last write of each leaves
    for call in filter(_is_fill, calls):
        array = call.inputs[0]
        run = runs.pop(array, []) if uses[array] == 1 and not array.hooks else []
        run.append(call)
        runs[call.outputs[0]] = run
    absorbed = {call for run in runs.values() for call in run[:-1]}
    joined = {run[-1]: _joined(run) for run in runs.values() if len(run) > 1}
    return [joined.get(call, call) for call in calls if call not in absorbed]


def _is_fill(call: Call) -> bool:
    is_write = call.replay.name == "setitem" and len(call.inputs) == 2 and not any(call.cut)
    return is_write and call.replay.written == [0] and call.replay.has_basic_key


def _joined(run: Sequence[Call]) -> Call:
    """One gather from all the parts, whose gradient is one scatter."""
    inputs = [run[0].inputs[0], *(call.inputs[1] for call in run)]
    sizes = [value.sample.numel() for value in inputs]
    numbers = torch.split(torch.arange(sum(sizes)), sizes)
    sources, *parts = (n.view(v.sample.shape) for n, v in zip(numbers, inputs, strict=True))
    sources = sources.clone()
    for call, part in zip(run, parts, strict=True):
        sources[call.replay.arguments[0][1]] = part

    def fill(*arrays: Tensor) -> Tensor:
        return torch.cat([array.flatten().to(arrays[0].dtype) for array in arrays]).take(sources)

    slots = tuple(map(Slot, range(len(inputs))))
    replay = Replay("setitem", fill, (slots, {}), [value.spec for value in inputs], returned=[0])
    tracked = [run[0].tracked[0], *(call.tracked[1] for call in run)]
    return replace(
        run[-1], replay=replay, inputs=inputs, tracked=tracked, cut=[False] * len(inputs)
    )
