"""Cutting a lowered program into regions to compile, and the ops between them that NumPy runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fluidnb.control_flow import Loop, LoopDef
from fluidnb.executor.fusion.kernels import Kernel, innermost
from fluidnb.executor.fusion.merging import merge_maps
from fluidnb.executor.fusion.rules import RULES
from fluidnb.executor.fusion.scheduling import Scheduler
from fluidnb.executor.fusion.sharing import choose_split
from fluidnb.executor.fusion.tensors import Buffer, Tensor, dense
from fluidnb.program import Block, DType, Operator, Size, Variable
from fluidnb.program.dims import names_in
from fluidnb.program.variable import Variables
from fluidnb.registry import OpDef

REGION = OpDef("region")

_DTYPES = ("float32", "float64", "int64", "int32", "bool")
_FEWEST_OPS = 3  # a call costs about as much as this many small NumPy ops


@dataclass
class Schedule:
    """A region's kernels. Its buffers' arguments are its inputs, then its outputs."""

    kernels: list[Kernel]
    guards: list[Size]  # none may be negative
    extents: list[Size]  # none may be 0
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]

    def fits(self, size: Callable[[Size], int]) -> bool:
        """Whether the kernels hold for a run's sizes."""
        extents = [s for v in (*self.inputs, *self.outputs) for s in v.shape] + self.extents
        return all(size(guard) >= 0 for guard in self.guards) and all(size(s) > 0 for s in extents)


def has_rule(op: Operator) -> bool:
    """Whether kernels can express an op; a back end may still prefer NumPy for it."""
    shapes = tuple(v.shape for v in (*op.inputs, *op.outputs))
    if any(v.dtype.name not in _DTYPES for v in (*op.inputs, *op.outputs)):
        return False
    if any(0 in shape for shape in shapes):
        return False
    if any(size.is_unknown for size in names_in((*shapes, *op.attrs.values()))):
        return False
    if isinstance(op.definition, LoopDef):
        return Loop(op).test is None
    return op.definition.primitive and (op.definition.elementwise or op.type in RULES)


def _is_view(op: Operator) -> bool:
    return op.definition.view and op.type not in ("ascontiguousarray", "check_range")


def cut_into_regions(
    block: Block, compiles: Callable[[Operator], bool], is_large: Callable[[Operator], bool]
) -> None:
    """Replace runs of ops by region ops, whose attribute "ops" holds them.

    A view costs nothing on either side, so it stays, and each region repeats those it reads.
    """
    groups: list[tuple[list[Operator], list[Operator]]] = [([], [])]  # a region, then the others
    later: set[Variable] = set()  # what the open region cannot read
    views = {op.outputs[0]: op for op in block.ops if _is_view(op) and compiles(op)}

    def base(variable: Variable) -> Variable:
        while variable in views:
            variable = views[variable].inputs[0]
        return variable

    for op in block.ops:
        if op.outputs and op.outputs[0] in views:
            groups[-1][1].append(op)
        elif compiles(op):
            if not later.isdisjoint(map(base, op.inputs)):
                groups.append(([], []))
                later = set()
            groups[-1][0].append(op)
        else:
            for inner in op.blocks:
                cut_into_regions(inner, compiles, is_large)
            groups[-1][1].append(op)
            later.update(op.outputs)
    needed, kept = set(block.outputs), []
    order = {op: place for place, op in enumerate(block.ops)}
    for members, others in reversed(groups):
        if len(members) >= _FEWEST_OPS or any(op.blocks or is_large(op) for op in members):
            plain, fused = others, members
        else:
            plain, fused = sorted(members + others, key=order.__getitem__), []
        for op in reversed(plain):
            if not (op.outputs and op.outputs[0] in views) or op.outputs[0] in needed:
                kept.append(op)
                needed.update(op.inputs)
        if fused:
            kept.append(_region(block, _with_views(fused, views, order), needed, views))
            needed.update(kept[-1].inputs)
    block.ops = kept[::-1]


def _with_views(
    members: list[Operator], views: Mapping[Variable, Operator], order: Mapping[Operator, int]
) -> list[Operator]:
    ops = list(members)
    seen = set(ops)
    for op in ops:
        found = [views[v] for v in dict.fromkeys(op.inputs) if v in views and views[v] not in seen]
        seen.update(found)
        ops += found
    return sorted(ops, key=order.__getitem__)


def _region(
    block: Block, ops: list[Operator], needed: set[Variable], views: Mapping[Variable, Operator]
) -> Operator:
    made = [v for op in ops for v in op.outputs]
    read = dict.fromkeys(v for op in ops for v in op.inputs)
    own = set(made)
    inputs = [v for v in read if v not in own and (v.kind != "constant" or v.shape)]
    region = Operator(block, REGION, inputs, (), {"ops": ops}, ops[0].source)
    # The outputs keep the op that makes them, for the scheduler.
    region.outputs = Variables(v for v in made if v in needed and v not in views)
    region.origin = ops[0].origin
    return region


def sizes_of(region: Operator, sizes: Mapping[str, int]) -> dict[str, int]:
    """Those of the named sizes that a region depends on."""
    inner = [
        op
        for member in region.attrs["ops"]
        for op in (member, *(i for block in member.blocks for i in block.walk()))
    ]
    mentioned = tuple(
        item
        for op in inner
        for item in (*op.attrs.values(), *(v.shape for v in (*op.inputs, *op.outputs)))
    )
    return {name: sizes[name] for name in names_in(mentioned)}


def schedule(region: Operator, sizes: Mapping[str, int], panel: Callable[[DType], int]) -> Schedule:
    outer_loops = sum(
        isinstance(b.owner.definition, LoopDef) for b in region.block.lineage() if b.owner
    )
    scheduler = Scheduler(RULES, sizes, panel, outer_loops)
    for place, variable in enumerate((*region.inputs, *region.outputs)):
        ref = Buffer(variable.dtype, variable.shape, dense(variable.shape), place).whole()
        if place < len(region.inputs):
            scheduler.values[variable] = Tensor.load(ref)
        else:
            scheduler.homes[variable] = ref
    scheduler.run(region.attrs["ops"], region.outputs)
    for output in region.outputs:
        scheduler.store(scheduler.homes[output], scheduler.read(output))
    kernels = merge_maps(scheduler.levels[0])
    for kernel in kernels:
        choose_split(kernel, scheduler.typical)
    guards = [
        guard
        for guard in dict.fromkeys(scheduler.guards)
        if not isinstance(guard, int) or guard < 0
    ]
    extents = [size for kernel in innermost(kernels) for size in kernel.shape]
    extents += [op.attrs["length"] for op in region.attrs["ops"] if op.blocks]
    return Schedule(kernels, guards, [*dict.fromkeys(extents)], region.inputs, region.outputs)
