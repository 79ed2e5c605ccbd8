"""Recording one real run: each call of a torch function or of a custom autograd.Function."""

from __future__ import annotations

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from fluidnb.importers.pytorch import aliasing, meanings
from fluidnb.importers.pytorch.aliasing import Write, base_of, is_same_view, memory_of
from fluidnb.importers.pytorch.places import Place, Places
from fluidnb.importers.pytorch.preserving import Preserver
from fluidnb.importers.pytorch.replaying import Draw, Replay, Slot
from fluidnb.importers.pytorch.tape import Call, Hooks, Leaf, Value
from fluidnb.importers.pytorch.tensors import is_dense, items_in, mapped, tensors_in
from fluidnb.program import Error


@dataclass
class _Binding:
    tensor: Tensor  # kept alive, so that its id and its memory's are not used again
    value: Value
    writes: int  # how many of the writes to its memory the value includes


class Recorder(TorchFunctionMode):
    """While it is `active`, fills `calls` and `leaves`."""

    def __init__(self, places: Places, preserver: Preserver) -> None:
        super().__init__()
        self.places, self._preserver = places, preserver
        self.calls: list[Call] = []
        self.leaves: dict[int, Leaf] = {}  # by the tensor's id
        self.hooked: list[Hooks] = []
        self._bindings: dict[int, _Binding] = {}
        self._sharing: defaultdict[int, list[_Binding]] = defaultdict(list)  # by memory
        self._writes: defaultdict[int, list[Write]] = defaultdict(list)
        self._fresh: dict[int, Tensor] = {}
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._thread = threading.current_thread()
        self._touched: dict[int, Tensor] | None = None  # what the custom Function now running read

    @contextmanager
    def active(self) -> Iterator[None]:
        """PyTorch tells a mode of neither custom Functions nor TorchScript, so those are patched.

        Every `Function.apply`, even one bound long ago, ends in its base class's.
        """
        patches = (
            (_SingleLevelFunction, "apply", classmethod(self._apply)),
            (torch.ScriptFunction, "__call__", self._script_call(torch.ScriptFunction)),
            (torch.ScriptMethod, "__call__", self._script_call(torch.ScriptMethod)),
        )
        with ExitStack() as stack:
            for owner, name, replacement in patches:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            stack.enter_context(self)
            yield

    @property
    def _is_listening(self) -> bool:
        return self._touched is None and threading.current_thread() is self._thread

    def _apply(self, cls: Any, *args: Any, **kwargs: Any) -> Any:
        function = partial(_apply_unrecorded, cls)
        if not self._is_listening:
            return function(*args, **kwargs)
        if cls.__module__ == "torch.utils.checkpoint":  # it only saves memory: record its inside
            has_gradient = any(x.requires_grad for x in tensors_in(args))
            with torch.set_grad_enabled(torch.is_grad_enabled() and has_gradient):
                return args[0](*args[2:])
        return self._record_whole(cls.__name__, function, args, kwargs, cls)

    def _script_call(self, kind: Any) -> Callable[..., Any]:
        original = kind.__call__

        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_listening:
                return original(script, *args, **kwargs)
            if kind is torch.ScriptMethod:
                raise self._refusal(
                    "A TorchScript module runs outside Python",
                    "Pass the module that it was made from.",
                )
            return self._record_whole(script.name, partial(original, script), args, kwargs, None)

        return call

    def _record_whole(self, name: str, function: Any, args: Any, kwargs: Any, custom: Any) -> Any:
        """Record as one call some code that makes torch calls of its own."""
        touched = self._touched = {}
        try:
            result = self._record(name, function, args, kwargs, custom)
            given = {id(x) for x in tensors_in((args, kwargs, result))}
            hidden = [x for key, x in touched.items() if custom and key not in given]
            if self.calls and self.calls[-1].replay.function is function:
                self.calls[-1].replay.buffers = [
                    x for x in hidden if id(x) in self._preserver.buffers
                ]
            # It will read the same tensors again, so they must not come to stand for other values.
            for tensor in hidden:
                if id(tensor) in self._bindings and not isinstance(tensor, torch.nn.Parameter):
                    self._record("numpy", partial(Tensor.numpy, force=True), (tensor,), {})
            return result
        finally:
            self._touched = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = meanings.name_of(func)
        if self._touched is not None:
            self._touched.update((id(x), x) for x in tensors_in((args, kwargs)))
        if self._touched is not None or meanings.is_metadata(name):
            return func(*args, **kwargs)
        if name == "backward":
            raise self._refusal("The function calls `backward`", "Return the loss in its place.")
        self._touched = {}  # a custom Function inside this call is part of it
        try:
            return self._dispatch(name, func, args, kwargs)
        finally:
            self._touched = None

    def _dispatch(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = tensors_in((args, kwargs))
        if not given or (name in meanings.SHAPE_ONLY and len(given) == 1):
            self._generators((args, kwargs))
            result = func(*args, **kwargs)
            for tensor in tensors_in(result):
                self._fresh[id(tensor)] = tensor
                if "empty" in name:  # what happened to be in memory could be NaN
                    tensor.detach().zero_()
            return result
        if name == "detach_":
            self.value_of(args[0])
            detached = self._record("detach", Tensor.detach, args, {})
            self._bind(func(*args), self.value_of(detached))
            return args[0]
        if func is torch.autograd.grad:
            return self._gradient(args, kwargs)
        if func.__name__ == "__set__" or name in ("requires_grad_", "register_hook", "grad"):
            return self._change(name, func, args, kwargs)
        if func is torch.nn.functional.embedding and kwargs.get("max_norm") is not None:
            with torch.no_grad():  # it first shortens the rows, unseen by autograd
                limits = (args[1], args[0].contiguous(), kwargs["max_norm"], kwargs["norm_type"])
                self._record("embedding_renorm_", torch.embedding_renorm_, limits, {})
            kwargs = kwargs | {"max_norm": None}
        if name == "ctc_loss" and args and args[0].logsumexp(-1).abs().max() < 1e-4:
            func = partial(_after_log_softmax, func)
        result = self._record(name, func, args, kwargs)
        if meanings.may_decide_shape(name, given):  # Python can branch on that without a call
            for tensor in [y for y in tensors_in(result) if all(y is not x for x in given)][:1]:
                self._record("shape", Tensor.size, (tensor,), {})
        return result

    def _change(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call on a tensor's own attributes, not on the numbers in its memory."""
        tensor, old = args[0], self.value_of(args[0])
        result = func(*args, **kwargs)
        if name == "data":
            new = self.value_of(args[1])
            self._bind(tensor, self._unseen(tensor, old, new, self.places.here()))
        elif name == "register_hook":
            self._note_hooks(tensor, old)
            self._preserver.callback(result.remove)
        return result

    def _note_hooks(self, tensor: Tensor, value: Value) -> None:
        table = tensor._backward_hooks
        if table and not any(table is known for _, known, _ in self.hooked):
            self.hooked.append(Hooks(value, table, self.places.here()))

    def _gradient(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """`torch.autograd.grad`, as in a gradient penalty. Its inputs are (*y, *dy, *x)."""
        ys, xs = tensors_in(args[0]), tensors_in(args[1])
        seeds = tensors_in(kwargs.get("grad_outputs")) or [torch.ones_like(y) for y in ys]
        kwargs["retain_graph"] = True  # the comparison with PyTorch goes back through it
        result = torch.autograd.grad(*args, **kwargs)
        found = [(x, g) for x, g in zip(xs, result, strict=True) if g is not None]
        if kwargs.get("is_grads_batched") or len(seeds) != len(ys):
            raise self._refusal(
                "`autograd.grad` has batched or partial seeds", "Give one per output."
            )
        inputs = [self.value_of(x) for x in (*ys, *seeds, *(x for x, _ in found))]
        outputs = [self._bind(g, Value(g.detach(), g.requires_grad)) for _, g in found]
        replay = Replay("grad", torch.autograd.grad, ((), {}), [])
        self.calls.append(Call(replay, inputs, outputs, self.places.here(), (), (), "gradient"))
        return result

    def _record(self, name: str, function: Any, args: Any, kwargs: Any, custom: Any = None) -> Any:
        # A sparse tensor from outside, such as a graph's edges, stays among the fixed arguments.
        given = [x for x in tensors_in((args, kwargs)) if is_dense(x) or x.requires_grad]
        tensors = [*{id(x): x for x in given}.values()]
        inputs = [self.value_of(x) for x in tensors]
        slots = {id(x): Slot(i) for i, x in enumerate(tensors)}
        arguments = mapped(lambda x: slots.get(id(x)) or _settled(x), (tuple(args), kwargs))
        replay = Replay(name, function, arguments, [v.spec for v in inputs], custom)
        if torch.is_autocast_enabled("cpu"):
            replay.autocast = torch.get_autocast_dtype("cpu")
        tracked = [x.requires_grad for x in tensors]
        versions = [_version(x) for x in tensors]
        # Normalisation updates its running statistics without telling autograd.
        statistics = {
            i: x.clone() for i, x in enumerate(tensors) if meanings.may_be_statistic(name, x)
        }
        draws = [Draw(g, g.get_state()) for g in self._generators(arguments)]

        result = function(*args, **kwargs)

        replay.draws = [d for d in draws if not torch.equal(d.state, d.generator.get_state())]
        replay.written = [
            i
            for i, x in enumerate(tensors)
            if _version(x) != versions[i] or (i in statistics and not torch.equal(x, statistics[i]))
        ]
        returned = tensors_in(result)
        replay.returned = [i for i, y in enumerate(returned) if id(y) not in slots]
        is_reading = not returned and not replay.written and meanings.is_reading(function, result)
        if not (replay.returned or replay.written or is_reading):
            return result
        cut = [not torch.is_grad_enabled()] * len(tensors)
        call = Call(replay, inputs, [], self.places.here(), tracked, cut)
        self.calls.append(call)
        if is_reading:
            call.kind, call.result = "reading", meanings.as_read(result, tensors[0])
        written = [tensors[i] for i in replay.written]
        made = [self._new_value(returned[i]) for i in replay.returned]
        call.outputs = made + [Value(x.detach(), x.requires_grad, True) for x in written]
        self._note_writes(written, call.outputs[len(made) :], call.place)
        for index, value in zip(replay.returned, made, strict=True):
            self._bind(returned[index], value)
        return result

    def _generators(self, arguments: Any) -> list[torch.Generator]:
        found = [torch.default_generator]
        found += [x for x in items_in(arguments) if isinstance(x, torch.Generator)]
        for generator in found:
            self._preserver.generator(generator)
        return found

    def _note_writes(
        self, tensors: Sequence[Tensor], values: Sequence[Value], place: Place
    ) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            memory = memory_of(tensor)
            is_seen = torch.is_grad_enabled() and not (tensor.requires_grad and tensor.is_leaf)
            self._writes[memory].append(Write(value, base_of(tensor) if is_seen else None, place))
            if is_seen:
                self._bind(tensor, value)
            else:
                value.requires_grad = False

    def value_of(self, tensor: Tensor) -> Value:
        """What a tensor holds now, with every write to its memory so far."""
        binding = self._bindings.get(id(tensor)) or self._meet(tensor)
        writes = self._writes[memory_of(tensor)]
        for write in writes[binding.writes :]:
            binding.value = self._after(write, tensor, binding.value)
        binding.writes = len(writes)
        return binding.value

    def _after(self, write: Write, tensor: Tensor, old: Value) -> Value:
        new, is_seen = write.value, write.base is base_of(tensor)
        if not is_same_view(old.sample, new.sample):
            if old.sample.dtype != new.sample.dtype:
                raise self._refusal(
                    "Memory is written in one dtype and read in another", "Clone it."
                )
            places = aliasing.overlap(old.sample, new.sample)
            if not (places >= 0).any():
                return old
            overlay = partial(aliasing.overlay, places=places)
            new = self._derive("view_update", overlay, [old, new], [not is_seen] * 2, write.place)
        return new if is_seen else self._unseen(tensor, old, new, write.place)

    def _unseen(self, tensor: Tensor, old: Value, new: Value, place: Place) -> Value:
        """A tensor's value after a write that autograd did not connect to it."""
        if not tensor.requires_grad:
            return self._derive("detach", Tensor.detach, [new], [True], place, tensor)
        cut = [False, True, True]
        return self._derive("data_update", aliasing.graft, [old, new, old], cut, place, tensor)

    def _derive(
        self,
        name: str,
        function: Callable[..., Tensor],
        inputs: list[Value],
        cut: list[bool],
        place: Place,
        like: Tensor | None = None,
    ) -> Value:
        """Add a call that the model did not make, but that says what happened."""
        slots = tuple(map(Slot, range(len(inputs))))
        replay = Replay(name, function, (slots, {}), [v.spec for v in inputs], returned=[0])
        tracked = [v.requires_grad for v in inputs]
        flows = name == "data_update" or (any(tracked) and not any(cut))
        output = Value(inputs[0].sample if like is None else like.detach(), flows)
        self.calls.append(Call(replay, inputs, [output], place, tracked, cut))
        return output

    def _bind(self, tensor: Tensor, value: Value) -> Value:
        memory = memory_of(tensor)
        binding = self._bindings[id(tensor)] = _Binding(tensor, value, len(self._writes[memory]))
        self._sharing[memory].append(binding)
        return value

    def _new_value(self, tensor: Tensor) -> Value:
        if torch.nn.parameter.is_lazy(tensor):
            raise self._refusal("A lazy module has no parameters yet", "Run it once first.")
        if tensor.device.type != "cpu":
            raise self._refusal(
                f"A tensor is on {tensor.device}", "Move model and data to the CPU."
            )
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise self._refusal("A tensor is sparse, nested or quantised", "Use a dense one.")
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise self._refusal(
                "A tensor is inside a torch.func transform", "Use a loop or a batch."
            )
        return Value(tensor.detach(), tensor.requires_grad)

    def _meet(self, tensor: Tensor) -> _Binding:
        """Take in a tensor that no recorded call returned."""
        value, node = self._new_value(tensor), tensor.grad_fn
        if node is not None and node._sequence_nr() >= self._first_node and tensor._base is None:
            raise self._refusal(
                f"A tensor with `{node.name()}` was made in another thread or in compiled code",
                "Wrap that code in a torch.autograd.Function.",
            )
        if (twin := self._twin_of(tensor)) is not None:
            inputs, place = [self.value_of(twin)], self.places.here()
            detached = self._derive("detach", Tensor.detach, inputs, [False], place)
            detached.requires_grad = False
            self._bind(tensor, detached)
            return self._bindings[id(tensor)]
        leaf = Leaf(tensor, value, self._preserver.tensor(tensor), id(tensor) in self._fresh)
        self.leaves[id(tensor)] = leaf
        self._bind(tensor, value)
        self._note_hooks(tensor, value)
        if self._writes[memory_of(tensor)]:
            self._bindings[id(tensor)].writes = 0
        return self._bindings[id(tensor)]

    def _twin_of(self, tensor: Tensor) -> Tensor | None:
        """What it was detached from without a call, as by `Variable(h)` or `nn.Parameter(h)`."""
        for binding in self._sharing[memory_of(tensor)] if self._touched is not None else ():
            other = binding.tensor
            are_both_trained = tensor.requires_grad and isinstance(other, torch.nn.Parameter)
            if (
                is_same_view(other, tensor)
                and id(other) not in self._fresh
                and not are_both_trained
            ):
                return other
        return None

    def _refusal(self, problem: str, remedy: str) -> Error:
        source = self.places.here().source
        return Error(f"{problem}, so from_torch cannot record it.", remedy, source=source)


def _apply_unrecorded(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)


def _after_log_softmax(loss: Any, log_probs: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The gradient of ctc_loss is right only together with that of the log_softmax before it."""
    return loss(log_probs.log_softmax(-1), *args, **kwargs)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _settled(argument: Any) -> Any:
    """Out of reach of later edits, if it is a NumPy array."""
    return copy.copy(argument) if hasattr(argument, "__array_interface__") else argument
