"""Putting back whatever a run of the model changes."""

from __future__ import annotations

import copy
import random
import threading
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from fluidnb.importers.pytorch.tensors import to_array
from fluidnb.program import Array


class Preserver(ExitStack):
    """On exit, restores the generators, and each module and tensor that it was shown."""

    def __enter__(self) -> Self:
        self.modules: dict[int, torch.nn.Module] = {}
        self._generators: set[torch.Generator] = set()
        self._thread = threading.current_thread()
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.generator(torch.default_generator)
        self.callback(register_module_forward_pre_hook(self._before_forward).remove)
        return self

    def _before_forward(self, module: torch.nn.Module, args: object) -> None:
        if threading.current_thread() is self._thread:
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
                for held in (attributes, *attributes.values()):
                    if isinstance(held, dict | list | set):
                        self.callback(_refill, held, copy.copy(held))

    def tensor(self, tensor: Tensor) -> Array:
        """Keep a tensor's numbers, flag and gradient, and give a copy of the numbers."""
        if tensor.is_leaf:
            self.callback(_put_back_flags, tensor, tensor.requires_grad, tensor.grad)
        return to_array(tensor.detach().clone())

    def changed(self, tensor: Tensor, original: Tensor, before: Array) -> None:
        """A tensor was written to, or given other memory. `original` is its first `.data`."""
        self.callback(_put_back, tensor, original, before)


def _refill(held: Any, items: Any) -> None:
    held.clear()
    held.extend(items) if isinstance(held, list) else held.update(items)


def _put_back_flags(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf and tensor._base is None:  # the run wrote a tracked value into it
        tensor.detach_()
    if tensor.is_leaf and not tensor.is_inference():
        tensor.requires_grad, tensor.grad = requires_grad, grad


def _put_back(tensor: Tensor, original: Tensor, before: Array) -> None:
    numbers = torch.from_numpy(before)
    if 0 not in original.stride():  # an expanded view cannot be written to, but its base can
        original.copy_(torch.view_as_complex(numbers) if original.is_complex() else numbers)
    tensor.data = original
