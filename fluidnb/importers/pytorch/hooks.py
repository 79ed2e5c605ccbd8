"""Gradient hooks. One that changes a gradient becomes an op; one that only looks is left out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from fluidnb.importers.pytorch.replaying import Slot
from fluidnb.importers.pytorch.tape import Call, Hook, Hooks, Value
from fluidnb.importers.pytorch.tensors import tensors_in


def _watched(hook: Hook, on_change: Callable[[Hook], object]) -> Hook:
    def watched(*args: Any) -> Any:
        versions = [x._version for x in tensors_in(args)]
        result = hook(*args)
        if result is not None or versions != [x._version for x in tensors_in(args)]:
            on_change(hook)
        return result

    return watched


@contextmanager
def watching_tensors(hooked: Iterable[Hooks]) -> Iterator[None]:
    """During a backward pass, note on each value the hooks that change its gradient."""

    def note(owner: Hooks, hook: Hook) -> None:
        owner.value.hooks.append((hook, owner.place))

    before = [(owner, dict(owner.table)) for owner in hooked]
    try:
        for owner, hooks in before:
            owner.table.update({k: _watched(h, partial(note, owner)) for k, h in hooks.items()})
        yield
    finally:
        for owner, hooks in before:
            owner.table.update(hooks)


def with_rule(forward: Callable[..., Any], rule: Callable[..., Any], blamed: Hook) -> Any:
    """An autograd.Function whose `backward` is `rule`, and counts as written where `blamed` is."""
    methods = {
        "forward": staticmethod(lambda ctx, *inputs: forward(*inputs)),
        "backward": staticmethod(wraps(blamed)(lambda ctx, *upstream: rule(*upstream))),
    }
    return type("backward_hook", (torch.autograd.Function,), methods)


class ModuleHooks:
    """The full backward hooks of one call of a module.

    PyTorch passes the module's inputs, and later its outputs, through a call that changes nothing.
    A hook at the inputs also reads the gradients at the outputs. So that they reach it, the first
    call makes zeros, which the second adds to the outputs.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner  # PyTorch's BackwardHook
        self.calls: dict[str, Call] = {}  # by side, "input" or "output"
        self._changing: dict[str, list[Hook]] = {"input": [], "output": []}
        for side, hooks in (("input", runner.user_hooks), ("output", runner.user_pre_hooks)):
            hooks[:] = [_watched(hook, self._changing[side].append) for hook in hooks]

    def settle(self) -> None:
        """After the backward pass: rewrite both calls, so that they do what the hooks did."""
        zeros: dict[int, Value] = {}  # by the place of the output that each is added to
        if self._changing["input"]:
            call = self.calls["output"]
            outputs = [call.inputs[slot.index] for slot in call.replay.arguments[0]]
            zeros = {i: replace(y, hooks=[]) for i, y in enumerate(outputs) if y.requires_grad}
            self._enter(self.calls["input"], zeros)
        if zeros or self._changing["output"]:
            self._leave(self.calls["output"], zeros)
        for call in self.calls.values():
            call.replay.name = "backward_hook"

    def _enter(self, call: Call, zeros: dict[int, Value]) -> None:
        count = len(call.replay.arguments[0])
        samples = [value.sample for value in zeros.values()]

        def forward(*xs: Tensor) -> Any:
            return *map(torch.clone, xs), *(torch.zeros(y.shape, dtype=y.dtype) for y in samples)

        def rule(*upstream: Tensor) -> Any:
            dys = dict(zip(zeros, upstream[count:], strict=True))
            spread = self._spread("output", dys.items())
            return self._apply("input", upstream[:count], spread)

        self._rewrite(call, with_rule(forward, rule, self._changing["input"][0]))
        call.replay.returned += range(count, count + len(zeros))
        call.outputs += zeros.values()

    def _leave(self, call: Call, zeros: dict[int, Value]) -> None:
        count = len(call.replay.arguments[0])

        def forward(*xs: Tensor) -> Any:
            added = dict(zip(zeros, xs[count:], strict=True))
            return tuple(
                y + added[i] if i in added else y.clone() for i, y in enumerate(xs[:count])
            )

        def rule(*upstream: Tensor) -> Any:
            dys = self._apply("output", upstream)
            return *dys, *(dys[i] for i in zeros)

        self._rewrite(call, with_rule(forward, rule, [*self._changing["output"], rule][0]))
        slots = map(Slot, range(len(call.inputs), len(call.inputs) + len(zeros)))
        call.replay.arguments = ((*call.replay.arguments[0], *slots), {})
        call.inputs += zeros.values()
        call.replay.specs = [value.spec for value in call.inputs]
        call.tracked = [*call.tracked, *[True] * len(zeros)]
        call.cut = [*call.cut, *[False] * len(zeros)]

    def _rewrite(self, call: Call, function: Any) -> None:
        call.replay.custom, call.replay.function = function, function.apply

    def _spread(self, side: str, gradients: Iterable[tuple[int, Tensor]]) -> tuple[Any, ...]:
        """As hooks get them: with None for each argument or result that is no tensor."""
        places = getattr(self._runner, f"{side}_tensors_index")
        found = {places[i]: gradient for i, gradient in gradients}
        return tuple(map(found.get, range(getattr(self._runner, f"n_{side}s"))))

    def _apply(self, side: str, gradients: Sequence[Tensor], *more: Any) -> tuple[Any, ...]:
        spread = self._spread(side, enumerate(gradients))
        for hook in self._changing[side]:
            spread = hook(self._runner.module, spread, *more) or spread
        return tuple(spread[i] for i in getattr(self._runner, f"{side}_tensors_index"))
