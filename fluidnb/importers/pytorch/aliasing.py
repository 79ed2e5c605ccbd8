"""A write into a tensor, as the new values that it gives to the tensors that share its memory."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fluidnb.importers.pytorch.places import Place
from fluidnb.importers.pytorch.tape import Value


class Write(NamedTuple):
    value: Value  # what the written tensor holds now
    base: Tensor | None  # the tensor whose views autograd told of the write, if it saw it
    place: Place


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.is_set_to(b)


def overlap(alias: Tensor, written: Tensor) -> Tensor:
    """For each element of `alias`, its flat place in `written`, or -1 if it is not in there."""

    def view(memory: Tensor, like: Tensor) -> Tensor:
        return memory.as_strided(like.shape, like.stride(), like.storage_offset())

    memory = torch.full((alias.untyped_storage().nbytes() // alias.element_size(),), -1)
    view(memory, written).copy_(torch.arange(written.numel()).view(written.shape))
    return view(memory, alias).clone()


def overlay(old: Tensor, written: Tensor, places: Tensor) -> Tensor:
    return torch.where(places < 0, old, written.reshape(-1)[places])


def graft(old: Tensor, new: Tensor, held: Tensor) -> Tensor:
    """After a write that autograd did not see: the new numbers, with the old gradient path."""
    return new + torch.where(held.isfinite(), old - held, 0)
