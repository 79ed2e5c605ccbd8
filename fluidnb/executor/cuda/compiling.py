"""Compiling a lowered program for a CUDA device, all but the ops that CuPy does as well."""

from collections.abc import Mapping
from types import ModuleType

from fluidnb.executor.cost import multiply_adds
from fluidnb.executor.cuda.module import Module, elementwise_types
from fluidnb.executor.cuda.region import Region
from fluidnb.executor.fusion.regions import REGION, cut_into_regions, has_rule, schedule, sizes_of
from fluidnb.program import Block, Operator

# Multiply-adds in one product. A call of cuBLAS ends a graph, so it must gain more than that costs.
_FOR_CUBLAS = 2**28
_NO_PANELS = 2**62  # as a panel's width: no matrix is packed
_ONLY_FOR = {"floor_divide": "i", "remainder": "i", "power": "f", "matmul": "f"}


def compile_regions(block: Block, sizes: Mapping[str, int], cupy: ModuleType) -> None:
    """Replace what can be compiled by region ops, each with a callable in its attribute "run"."""

    def compiles(op: Operator) -> bool:
        if not has_rule(op):
            return False
        if op.blocks:
            return all(map(compiles, op.blocks[0].ops))
        if op.outputs[0].dtype.kind not in _ONLY_FOR.get(op.type, "bif"):
            return False
        if op.type == "matmul":
            return multiply_adds(op, sizes) < _FOR_CUBLAS
        return not op.definition.elementwise or op.type in elementwise_types()

    # Even one op is worth a region: CuPy would compile a kernel of its own for it.
    cut_into_regions(block, compiles, lambda op: True)
    module = Module(cupy)
    for op in block.walk():
        if op.definition is REGION:
            own = sizes_of(op, sizes)
            op.attrs["run"] = Region(schedule(op, own, lambda dtype: _NO_PANELS), module, own)
