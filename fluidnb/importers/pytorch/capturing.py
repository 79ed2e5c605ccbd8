"""`from_torch`: run the model once, build its program, and compare the two."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fluidnb.debugger import diagnose
from fluidnb.importers.pytorch import naming
from fluidnb.importers.pytorch.building import Builder
from fluidnb.importers.pytorch.comparing import Eager, compare
from fluidnb.importers.pytorch.filling import with_fills_joined
from fluidnb.importers.pytorch.hooks import watching_tensors
from fluidnb.importers.pytorch.places import Places
from fluidnb.importers.pytorch.preserving import Preserver
from fluidnb.importers.pytorch.recording import Recorder
from fluidnb.importers.pytorch.tape import Leaf, Value
from fluidnb.importers.pytorch.tensors import is_dense, to_array
from fluidnb.importers.pytorch.tracking import Tracker
from fluidnb.program import Array, Error, Program, Variable
from fluidnb.program.journal import collector_paused
from fluidnb.program.variable import Kind

_MOST_LITTER = 2**25  # bytes
_BYTES_PER_CALL = 4096
_uncollected: list[int] = []  # about how many bytes each capture since the last collection holds


class _Run(NamedTuple):
    """The one real run of the model."""

    tracker: Tracker
    modules: Collection[torch.nn.Module]
    loss: Value
    eager: Eager
    failure: Exception | None  # what the model raised; `loss` is then a NaN that it held


def capture(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Variable, dict[str, Array]]:
    _collect_earlier_captures()
    arguments = [*naming.named_items(naming.named_arguments(fn, args, kwargs))]
    around = [*arguments, *naming.named_items(naming.surroundings(fn))]
    known = {id(item): name for name, item in reversed(around)}
    tensors = [x for _, x in arguments if is_dense(x)]
    modules = [x for _, x in around if isinstance(x, torch.nn.Module)]
    with collector_paused(), closing(Places(sys._getframe())) as places:
        run = _run(partial(fn, *args, **kwargs), tensors, modules, places)
        loss, variables = _build(run, lambda item: known.get(id(item)) or places.name_of(item))
        held = sum(leaf.array.nbytes for leaf in variables)
        _uncollected.append(held + _BYTES_PER_CALL * len(run.tracker.calls))
        feed = {v.name: leaf.array for leaf, v in variables.items() if v.kind == "data"}
        if run.failure is not None:
            raise _explained(run.failure, loss, feed)
        if loss.kind == "constant":
            raise Error(
                "The loss is a constant: no torch call made it from a parameter or an argument.",
                "Return the tensor that the model computes.",
            )
        compare(loss, feed, run.eager, variables, _precision(run.tracker))
    return loss, feed


def _collect_earlier_captures() -> None:
    """Each holds a copy of the weights in a cycle, and with torch loaded Python seldom collects.

    The latest is left out of the count, since the cell that runs again still holds it.
    """
    if sum(_uncollected[:-1]) > _MOST_LITTER:
        gc.collect()
        del _uncollected[:-1]


def _run(
    model: Callable[[], Any], given: list[Tensor], modules: list[torch.nn.Module], places: Places
) -> _Run:
    failure = None
    with torch.inference_mode(False), torch.enable_grad(), Preserver() as preserver:
        tracker = Tracker(places, preserver)
        recorder = Recorder(tracker, preserver)
        for module in modules:
            preserver.module(module)
        for tensor in given:
            tracker.take_argument(tensor)
        with _uncompiled(), recorder.active():
            try:
                loss = _as_loss(model())
            except Exception as cause:  # PyTorch often raises on a NaN: find where that was made
                if isinstance(cause, Error) or (spoilt := _latest_nan(tracker)) is None:
                    raise
                failure, loss = cause, spoilt.sum()
        value = tracker.value_of(loss)
        if any(_has_history(x) for key, x in tracker.leaves.items() if key not in tracker.given):
            # That tensor may come from another thread: compare every parameter's gradient.
            for module in preserver.modules.values():
                for parameter in module.parameters(recurse=False):
                    tracker.value_of(parameter)
        eager = _differentiate(loss, tracker)
    for hooks in recorder.module_hooks.values():
        hooks.settle()
    return _Run(tracker, preserver.modules.values(), value, eager, failure)


def _build(
    run: _Run, name_of: Callable[[object], str | None]
) -> tuple[Variable, dict[Leaf, Variable]]:
    """The modules are as they were again, so a buffer that the run replaced still has its name."""
    tracker, program = run.tracker, Program()
    names = naming.ModuleNames(run.modules, tracker.calls, tracker.leaves, name_of)
    leaves = {k: tracker.leaves.get(k) or _unused(x) for k, (_, x) in names.parameters.items()}
    leaves |= tracker.leaves
    kinds = {leaf: _kind(leaf, key in tracker.given, names) for key, leaf in leaves.items()}
    parameters = {leaf.value for leaf, kind in kinds.items() if kind == "parameter"}
    builder = Builder(program, naming.Scopes(tracker.calls, parameters, names))
    variables = {}
    for leaf, kind in kinds.items():
        key, name = id(leaf.tensor), ""
        if kind != "constant":
            held = names.parameters[key][0] if key in names.parameters else names.buffers.get(key)
            name = held or name_of(leaf.tensor) or program.fresh_name(kind)
        variables[leaf] = builder.declare(leaf, name, kind)
    calls = with_fills_joined(tracker.calls, run.loss)
    return builder.build(calls, run.loss, tracker.places.here()), variables


def _latest_nan(tracker: Tracker) -> Tensor | None:
    with torch._C.DisableTorchFunction():
        floats = (x for x in tracker.latest_first() if x.is_floating_point())
        return next((x for x in floats if x.isnan().any()), None)


def _explained(failure: Exception, spoilt: Variable, feed: Mapping[str, Array]) -> Exception:
    with suppress(Error):  # the model's own exception matters more
        for finding in [f for f in diagnose(spoilt, feed).findings if f.kind == "non_finite"][:1]:
            details = [line for line in finding.details if not line.startswith("It spoils")]
            origin = replace(finding, details=details)
            failure.add_note(f"The model held NaN when it raised this. fluidnb found:\n{origin}")
    return failure


def _has_history(leaf: Leaf) -> bool:
    return leaf.value.requires_grad and not leaf.tensor.is_leaf


def _uncompiled() -> AbstractContextManager[Any]:
    """Run a `torch.compile`d model as plain Python. Without one, its slow import is spared."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )


def _as_loss(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss
    found = type(result).__name__
    if isinstance(loss, Tensor):
        found = f"a tensor of shape {tuple(loss.shape)} and {loss.dtype}"
    raise Error(
        f"from_torch needs a loss with one float element, but the model returned {found}.",
        "Wrap it with its loss: `fl.from_torch(lambda x, y: F.cross_entropy(model(x), y), x, y)`.",
    )


def _differentiate(loss: Tensor, tracker: Tracker) -> Eager:
    """PyTorch's own answer. The preserver puts each `.grad` back."""
    wanted = [leaf for leaf in tracker.leaves.values() if leaf.value.requires_grad]
    wanted = [leaf for leaf in wanted if leaf.tensor.requires_grad and not leaf.is_fresh]
    eager = Eager(to_array(loss).copy(), dict.fromkeys(wanted))
    if wanted and loss.requires_grad:
        for leaf in wanted:
            if leaf.tensor.is_leaf:
                leaf.tensor.grad = None
        try:
            with watching_tensors(tracker.hooked.values()):
                found = torch.autograd.grad(
                    loss, [leaf.tensor for leaf in wanted], allow_unused=True
                )
        except Exception as cause:
            eager.failure = cause
        else:
            for leaf, gradient in zip(wanted, found, strict=True):
                # A reversible layer's `backward` adds to `.grad` by itself.
                parts = [gradient, leaf.tensor.grad if leaf.tensor.is_leaf else None]
                given = [part for part in parts if part is not None]
                eager.gradients[leaf] = reduce(torch.add, given) if given else None
    return eager


def _unused(parameter: Tensor) -> Leaf:
    value = Value(parameter.detach(), parameter.requires_grad)
    return Leaf(parameter, value, to_array(parameter).copy(), False)


def _kind(leaf: Leaf, is_given: bool, names: naming.ModuleNames) -> Kind:
    if isinstance(leaf.tensor, torch.nn.Parameter):
        return "parameter" if leaf.value.spec.is_float else "state"
    if is_given:
        return "data"
    if leaf.value.requires_grad and not leaf.is_fresh:
        return "parameter"
    return "state" if id(leaf.tensor) in names.buffers else "constant"


def _precision(tracker: Tracker) -> float:
    """The rounding unit of the narrowest float type that the run computed in."""
    dtypes = {value.sample.dtype for call in tracker.calls for value in call.outputs}
    floats = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return float(max((torch.finfo(dtype).eps for dtype in floats), default=0))
