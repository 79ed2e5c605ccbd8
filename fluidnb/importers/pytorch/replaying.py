"""Making a recorded call again on other tensors, and asking autograd for its gradient."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from fluidnb.importers.pytorch.tensors import Spec, encode, items_in, mapped, tensors_in, widened

# From encoded tensors to encoded tensors. The flag asks for float64 throughout.
Computation: TypeAlias = Callable[[Sequence[Tensor], bool], list[Tensor]]

_NARROWING = (Tensor.float, Tensor.half, Tensor.bfloat16)
_PLAIN = (int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size)


class Slot:
    """The place of an input among a call's arguments."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"<{self.index}>"


class Draw(NamedTuple):
    """A generator, in the state from which a call drew its random numbers."""

    generator: torch.Generator
    state: Tensor


@dataclass(eq=False)
class Replay:
    """A call, with slots in place of its tensors."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    specs: list[Spec]
    custom: Any = None  # the user's autograd.Function, or whatever has the `backward` to blame
    autocast: torch.dtype | None = None
    buffers: list[Tensor] = field(default_factory=list)  # the user's, which it reaches by itself
    draws: list[Draw] = field(default_factory=list)
    returned: list[int] = field(default_factory=list)  # the result's tensors that are new
    written: list[int] = field(default_factory=list)  # the inputs that it changes in place

    def __call__(self, tensors: Sequence[Tensor], wide: bool) -> list[Tensor]:
        """The new tensors, and then the changed inputs."""
        inputs, result = self.run(tensors, wide)
        found = tensors_in(result)
        return [
            *(encode(found[i]) for i in self.returned),
            *(encode(inputs[i]) for i in self.written),
        ]

    def run(self, tensors: Sequence[Tensor], wide: bool) -> tuple[list[Tensor], Any]:
        inputs = [spec.decode(x, wide) for spec, x in zip(self.specs, tensors, strict=False)]
        for index in range(len(inputs)) if self.custom else self.written:
            inputs[index] = inputs[index].clone()
        args, kwargs = self.filled(inputs)
        with ExitStack() as stack:
            for buffer in self.buffers:
                stack.callback(_write, buffer, _read(buffer))
            if self.draws:
                stack.enter_context(self.same_draws())
            if self.autocast and not wide:
                stack.enter_context(torch.autocast("cpu", self.autocast))
            return inputs, self.function(*args, **kwargs)

    def filled(self, inputs: Sequence[Any]) -> Any:
        return mapped(lambda x: inputs[x.index] if type(x) is Slot else x, self.arguments)

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        """Draw the recorded run's random numbers, and leave the generators as they are."""
        before = [generator.get_state() for generator, _ in self.draws]
        try:
            for generator, state in self.draws:
                generator.set_state(state)
            yield
        finally:
            for (generator, _), state in zip(self.draws, before, strict=True):
                generator.set_state(state)

    @cached_property
    def key(self) -> Hashable:
        """Equal for calls that do the same, as in the rounds of a loop."""
        if self.draws or any(type(x) not in (Slot, *_PLAIN) for x in items_in(self.arguments)):
            return self
        settings = repr((self.arguments, self.returned, self.written, self.autocast))
        return self.custom or self.function, settings, *self.specs

    @property
    def has_basic_key(self) -> bool:
        """For indexing: whether the key is of numbers and slices, which mean the same in NumPy."""
        key = self.arguments[0][1]
        is_plain = all(type(x) in (int, type(None), type(...)) for x in items_in(key))
        parts = key if isinstance(key, tuple) else (key,)
        return is_plain and not any(isinstance(part, list | tuple) for part in parts)

    @cached_property
    def named_arguments(self) -> dict[str, Any]:
        """The arguments by the names in the function's signature, or else by their places."""
        args, kwargs = self.arguments
        names: list[str] = []
        if inspect.isfunction(
            function := inspect.unwrap(getattr(self.custom, "forward", self.function))
        ):
            parameters = inspect.signature(function).parameters.values()
            names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            setup = getattr(self.custom, "setup_context", None)
            names = names[setup is torch.autograd.Function.setup_context :]  # without `ctx`
        names += [f"arg{i}" if i else "input" for i in range(len(names), len(args))]
        return dict(zip(names, args, strict=False)) | kwargs


def _read(buffer: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return buffer.detach().clone()


def _write(buffer: Tensor, numbers: Tensor) -> None:
    with torch._C.DisableTorchFunction():
        buffer.data.copy_(numbers)


def pulled_back(forward: Computation, outputs: int, wanted: Sequence[int]) -> Computation:
    """From (*dy, *x) to the gradients of the wanted x. It can be differentiated in turn."""

    def backward(tensors: Sequence[Tensor], wide: bool) -> list[Tensor]:
        upstream, inputs = tensors[:outputs], list(tensors[outputs:])
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad():
            for i in wanted:
                x = inputs[i]
                inputs[i] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            pairs = zip(forward(inputs, wide), upstream, strict=True)
            # Given edges, not tensors, autograd leaves the widening in force for a `backward`.
            seeds = [(get_gradient_edge(y), dy.to(y.dtype)) for y, dy in pairs if y.requires_grad]
            found = torch.autograd.grad(
                [edge for edge, _ in seeds],
                [get_gradient_edge(inputs[i]) for i in wanted],
                [dy for _, dy in seeds],
                create_graph=is_nested,
                allow_unused=True,
            )
        pairs_found = zip(found, wanted, strict=True)
        return [torch.zeros_like(inputs[i]) if g is None else g.to_dense() for g, i in pairs_found]

    return backward


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(_wide_argument, (args, kwargs or {}))
        return (Tensor.double if func in _NARROWING else func)(*args, **kwargs)


def _wide_argument(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.to(widened(item.dtype))
    if item is torch.FloatTensor:
        return torch.DoubleTensor
    return widened(item) if isinstance(item, torch.dtype) else item


@contextmanager
def in_float64() -> Iterator[None]:
    """Make `x.float()`, `dtype=torch.float32` and the default dtype all mean float64."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widening():
            yield
    finally:
        torch.set_default_dtype(default)
