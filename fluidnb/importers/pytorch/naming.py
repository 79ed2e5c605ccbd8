"""Names for what a model was given, for its parameters and buffers, and for its scopes."""

from __future__ import annotations

import dataclasses
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from fluidnb.debugger.unrolled import step_scope
from fluidnb.importers.pytorch.places import Place, PythonLoop, Round
from fluidnb.importers.pytorch.tape import Call, Value
from fluidnb.registry.kernels import closure_of


def named_arguments(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in has no signature
        parameters = inspect.signature(fn.forward if isinstance(fn, Module) else fn).parameters
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [name for name, p in parameters.items() if p.kind in kinds]
    names += [f"arg{i}" for i in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def named_items(tree: Any, name: str = "", seen: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and modules in nested arguments, with names such as `batch.image`."""
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(tree, torch.Tensor | Module):
        yield name, tree
    elif isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, tuple | list):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    elif hasattr(tree, "__dict__") and not callable(tree) and not inspect.ismodule(tree):
        items = [(key, x) for key, x in vars(tree).items() if isinstance(x, torch.Tensor | Module)]
    for key, item in items:
        if id(item) not in seen:
            yield from named_items(item, f"{name}.{key}" if name else str(key), (*seen, id(tree)))


def surroundings(fn: Any) -> dict[str, Any]:
    """What a callable is, is bound to, closes over or reads as globals."""
    if isinstance(fn, Module):
        return {"model": fn}
    if isinstance(fn, partial):
        return surroundings(fn.func) | named_arguments(fn.func, fn.args, fn.keywords)
    if inspect.ismethod(fn):
        return {"self": fn.__self__} | surroundings(fn.__func__)
    if not inspect.isfunction(fn):
        return {"self": vars(fn)} if hasattr(fn, "__dict__") else {}
    code = fn.__code__
    found = dict(zip(code.co_freevars, closure_of(fn), strict=True))
    return found | {name: fn.__globals__[name] for name in code.co_names if name in fn.__globals__}


class ModuleNames:
    """The path of each module and of each tensor that a module holds.

    Paths are those of `named_parameters()`. Only where several separate modules hold
    parameters does each path start with its module's name.
    """

    def __init__(
        self,
        modules: Iterable[Module],
        calls: Sequence[Call],
        used: Container[int],  # the ids of the tensors that the run read
        name_of: Callable[[object], str | None],
    ) -> None:
        ran = {id(m): m for call in calls for m in call.place.path if isinstance(m, Module)}
        known = ran | {id(module): module for module in modules}
        children = {id(child) for module in known.values() for child in module.children()}
        roots = [
            root
            for key, root in known.items()
            if key not in children
            and any(id(x) in ran or id(x) in used for x in (*root.modules(), *root.parameters()))
        ]
        # A wrapper made on the fly, such as `model[1:]`, has no parameters of its own to name.
        roots.sort(key=lambda root: -len([*root.parameters()]))
        owners = {id(p): root for root in reversed(roots) for p in root.parameters()}
        holders = [root for root in roots if root in owners.values()]
        roots = holders + [root for root in roots if root not in holders]
        self.paths: dict[int, tuple[str, ...]] = {}
        self.parameters: dict[int, tuple[str, torch.Tensor]] = {}
        self.buffers: dict[int, str] = {}
        taken: Counter[str] = Counter()
        for root in roots:
            prefix = "" if holders == [root] or roots == [root] else name_of(root) or "self"
            prefix = type(root).__name__ if prefix == "self" else prefix
            taken[prefix] += 1
            prefix += f"_{taken[prefix]}" * (taken[prefix] > 1)
            for path, module in root.named_modules(prefix=prefix):
                self.paths.setdefault(id(module), tuple(path.split(".")) if path else ())
            for name, parameter in root.named_parameters(prefix):
                self.parameters.setdefault(id(parameter), (name, parameter))
            for name, buffer in root.named_buffers(prefix):
                self.buffers.setdefault(id(buffer), name)


class Scopes:
    """A call's scope: its module's path, and the step of each loop over time around it."""

    def __init__(self, calls: Sequence[Call], parameters: set[Value], names: ModuleNames) -> None:
        self._paths = names.paths
        rounds: defaultdict[PythonLoop, defaultdict[Value, set[int]]]
        rounds = defaultdict(lambda: defaultdict(set))
        for call in calls:
            for part in call.place.path:
                if isinstance(part, Round):
                    using = rounds[part.loop]
                    for parameter in parameters.intersection(call.inputs):
                        using[parameter].add(part.number)
        # A loop over layers has other parameters in each round; one over time has the same.
        self._steps = {
            loop: loop.steps()
            for loop, using in rounds.items()
            if len(loop.rounds) > 1 and 2 * sum(len(n) > 1 for n in using.values()) >= len(using)
        }

    def of(self, place: Place) -> tuple[str, ...]:
        scope: list[str] = []
        outer: tuple[str, ...] = ()
        for part in place.path:
            if isinstance(part, Round):
                if part.loop in self._steps:
                    scope.append(step_scope(self._steps[part.loop][part.number]))
            elif (path := self._paths.get(id(part), outer)) != outer[: len(path)]:
                scope += path[len(outer) :] if path[: len(outer)] == outer else path
                outer = path
        return tuple(scope)
