"""Putting back whatever a run of the model changes."""

from __future__ import annotations

import copy
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from fluidnb.importers.pytorch.tensors import is_dense, to_array, to_tensor
from fluidnb.program import Array


class Preserver(ExitStack):
    """On exit, restores the generators, and each module and tensor that it was shown."""

    def __enter__(self) -> Self:
        self.modules: dict[int, torch.nn.Module] = {}
        self.buffers: set[int] = set()
        self._generators: set[torch.Generator] = set()
        self._thread = threading.current_thread()
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.generator(torch.default_generator)
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        self.callback(register_module_forward_pre_hook(self._before_forward).remove)
        return self

    def _before_forward(self, module: torch.nn.Module, args: object) -> None:
        if threading.current_thread() is self._thread:
            with torch._C.DisableTorchFunction():  # this is no part of the model's run
                self.module(module)

    def generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators.add(generator)
            self.callback(generator.set_state, generator.get_state())

    def module(self, root: torch.nn.Module) -> None:
        """Keep its attributes: a forward may count calls, cache a state or replace a buffer."""
        for module in () if id(root) in self.modules else root.modules():
            if id(module) not in self.modules:
                self.modules[id(module)] = module
                attributes = vars(module)
                for buffer in module.buffers(recurse=False):  # a `backward` or a hook may update it
                    if is_dense(buffer) and buffer.is_cpu and not is_lazy(buffer):
                        self.buffers.add(id(buffer))
                        self.tensor(buffer)
                for held in (attributes, *attributes.values()):
                    if isinstance(held, dict | list | set):
                        self.callback(_refill, held, copy.copy(held))

    def tensor(self, tensor: Tensor) -> Array:
        """Keep a tensor's numbers, flag and gradient, and give a copy of the numbers."""
        before = to_array(tensor.detach().clone())
        self.callback(_put_back, tensor, tensor.data, before)
        if tensor.is_leaf:
            self.callback(_put_back_flags, tensor, tensor.requires_grad, tensor.grad)
        return before


@contextmanager
def leaving_no_mark(runs_users_code: bool) -> Iterator[None]:
    """For making a call again. The recorded run has given all its warnings."""
    preserver = Preserver() if runs_users_code else nullcontext()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), preserver:
        yield


def _refill(held: Any, items: Any) -> None:
    held.clear()
    held.extend(items) if isinstance(held, list) else held.update(items)


def _put_back_flags(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf and tensor._base is None:  # the run wrote a tracked value into it
        tensor.detach_()
    if tensor.is_leaf and not tensor.is_inference():
        tensor.requires_grad, tensor.grad = requires_grad, grad


def _put_back(tensor: Tensor, original: Tensor, before: Array) -> None:
    """Go by the bits: a write through `.data` or NumPy leaves no other trace."""
    now, then = (to_tensor(a.view(f"i{a.itemsize}")) for a in (to_array(original), before))
    # An expanded view cannot be written to; a write to its base is undone there.
    if not torch.equal(now, then) and all(
        stride or size == 1 for size, stride in zip(original.shape, original.stride(), strict=True)
    ):
        numbers = torch.from_numpy(before)
        original.copy_(torch.view_as_complex(numbers) if original.is_complex() else numbers)
    if not tensor.is_set_to(original):
        tensor.data = original
