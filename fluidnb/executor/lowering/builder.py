"""Builds the lowered program, simplifying, sharing and hoisting each primitive as it is added."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fluidnb.executor.lowering.simplifying import CAST, simplified
from fluidnb.program import Array, Attrs, Block, DType, Operator, Program, Scratch, Type, Variable
from fluidnb.program.dims import names_in
from fluidnb.program.source import Source
from fluidnb.registry import OpDef
from fluidnb.registry.kernels import freeze

TAP = OpDef("tap")


class Builder:
    def __init__(self, host: Program) -> None:
        self.program = Scratch(host)
        self.origin: Operator | None = None  # the user's op that new ops are part of
        self.sparse: set[Variable] = set()  # zeros with something added at a few places
        self._known: dict[Block, dict[Hashable, Variable]] = {self.program.blocks[0]: {}}
        self._hoists: set[Block] = set()

    @contextmanager
    def new_block(self, hoists: bool) -> Iterator[Block]:
        """A sub-block. If it `hoists`, work that does not depend on it goes before it."""
        with self.program.new_block() as block:
            self._known[block] = {}
            if hoists:
                self._hoists.add(block)
            yield block

    def constant(self, array: Array, dtype: DType) -> Variable:
        top = self.program.blocks[0]
        key = (dtype, id(array) if array.ndim else (array.dtype, array.tobytes()))
        if (variable := self._known[top].get(key)) is None:
            variable = self._known[top][key] = top.add_constant(array, dtype)
        return variable

    def cast(self, value: Variable, dtype: DType) -> Variable:
        if value.dtype == dtype:
            return value
        return self.primitive(CAST, [value], Type(value.shape, dtype), {"dtype": dtype})

    def primitive(
        self, definition: OpDef, inputs: Sequence[Variable], type: Type, attrs: Attrs
    ) -> Variable:
        if (simpler := simplified(self, definition, inputs, type, attrs)) is not None:
            return simpler
        sizes = [*names_in((type.shape, *attrs.values()))] if attrs or not inputs else []
        fixed = (
            inputs and not type.shape and not sizes and all(v.kind == "constant" for v in inputs)
        )
        if fixed and (folded := _folded(definition, inputs, attrs)) is not None:
            return self.constant(folded, type.dtype)
        block = self.program.current_block
        if definition.is_random or any(size.is_unknown for size in sizes):
            visible = [block]  # it depends on the step, or on a size that this block may decide
        else:
            while block in self._hoists and all(v.block is not block for v in inputs):
                assert block.parent is not None
                block = block.parent
            visible = block.lineage()
        key = (definition, *map(id, inputs), type.shape, freeze(attrs) if attrs else None)
        for candidate in visible:
            if (known := self._known[candidate].get(key)) is not None:
                return known
        output = self._known[block][key] = self.append(
            definition, inputs, [type], attrs, (), block
        )[0]
        return output

    def append(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        types: Sequence[Type],
        attrs: Attrs,
        blocks: Sequence[Block] = (),
        block: Block | None = None,
    ) -> list[Variable]:
        block = block or self.program.current_block
        outputs = [Variable(block, definition.type, type, "result") for type in types]
        source = self.origin.source if self.origin else Source("", 0)
        op = block.append(definition, inputs, outputs, attrs, source)
        op.origin = self.origin
        if blocks:
            op.adopt(blocks)
        return outputs


def _folded(definition: OpDef, inputs: Sequence[Variable], attrs: Attrs) -> Array | None:
    assert definition.kernel is not None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(definition.kernel(np, *[v.value for v in inputs], **attrs))
    except (ValueError, IndexError):
        return None  # if it is needed, the run reports it at the user's line
