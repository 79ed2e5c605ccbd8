"""Compiling a lowered program for this processor, all but the ops that NumPy does as well."""

from collections.abc import Mapping

from fluidnb.executor.cost import count, multiply_adds
from fluidnb.executor.fusion.regions import REGION, cut_into_regions, has_rule, schedule, sizes_of
from fluidnb.executor.native.functions import BY_ELEMENT, FUNCTIONS, INTEGERS_ONLY
from fluidnb.executor.native.ir import Module
from fluidnb.executor.native.region import Region
from fluidnb.executor.native.scratch import Scratch
from fluidnb.executor.native.target import Library, Target, host
from fluidnb.program import Block, Operator

_LARGE = 4096  # elements
# Multiply-adds in one product, by vector width. With wide vectors our tiles come near BLAS's rate,
# and a product must be long to make up for BLAS's threads, which spin on after it against ours.
_FOR_BLAS = {128: 2**31, 256: 2**34, 512: 2**34}


def compile_regions(block: Block, sizes: Mapping[str, int]) -> None:
    """Replace what can be compiled by region ops, each with a callable in its attribute "run".

    `sizes` guide the choices; the code is right for any.
    """
    target = host()
    module, regions = emit_regions(block, sizes, target)
    if regions:
        library = Library(module, target)
        for region in regions:
            region.library = library


def emit_regions(
    block: Block, sizes: Mapping[str, int], target: Target
) -> tuple[Module, list[Region]]:
    def is_large(op: Operator) -> bool:
        return any(count(v.shape, sizes) > _LARGE for v in (*op.inputs, *op.outputs))

    def compiles(op: Operator) -> bool:
        if not has_rule(op):
            return False
        if op.blocks:
            return all(map(compiles, op.blocks[0].ops))
        floats = op.outputs[0].is_float
        if op.type == "matmul":
            return floats and multiply_adds(op, sizes) < _FOR_BLAS[target.vector_bits]
        if op.type in BY_ELEMENT:
            return floats and not is_large(op)
        if op.type in INTEGERS_ONLY:
            return not floats
        return not op.definition.elementwise or op.type in FUNCTIONS or op.type == "cast"

    cut_into_regions(block, compiles, is_large)
    module, scratch, regions = Module(), Scratch(), list[Region]()
    results = set(block.outputs)
    for op in block.walk():
        if op.definition is REGION:
            own = sizes_of(op, sizes)
            plan = schedule(op, own, target.panel)
            regions.append(Region(plan, module, target, own, scratch, results))
            op.attrs["run"] = regions[-1]
    return module, regions
