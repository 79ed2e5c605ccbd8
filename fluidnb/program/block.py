"""Ops, and the blocks that hold them in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fluidnb.program.dims import Dim, names_in
from fluidnb.program.listing import show_op
from fluidnb.program.source import Source
from fluidnb.program.types import Array, DType, Type
from fluidnb.program.variable import Kind, Variable, Variables

if TYPE_CHECKING:
    from fluidnb.program.passes import BackwardPass
    from fluidnb.program.program import Program
    from fluidnb.registry import OpDef

Attrs: TypeAlias = dict[str, Any]
Role: TypeAlias = Literal["forward", "backward", "optimize"]


@dataclass(frozen=True, eq=False)
class Body:
    """A grad op's arithmetic: its gradient rule, traced. Grad ops of one signature share it."""

    block: Block  # its inputs and outputs are those of the grad op
    reads: tuple[int, ...]  # each input's position in the forward op's (*dy, *y, *x)
    writes: tuple[int, ...]  # the forward input that each output is the gradient of
    source: Source | None  # the rule's line, if a user wrote it


class Operator:
    """One op in a block: `outputs = type(*inputs, **attrs)`."""

    __slots__ = (
        "attrs",
        "backward",
        "block",
        "blocks",
        "body",
        "definition",
        "forward",
        "inputs",
        "origin",
        "outputs",
        "role",
        "scope",
        "source",
    )

    def __init__(
        self,
        block: Block,
        definition: OpDef,
        inputs: Iterable[Variable],
        outputs: Iterable[Variable],
        attrs: Attrs,
        source: Source,
    ) -> None:
        self.block = block
        self.definition = definition
        self.inputs = Variables(inputs)  # with sub-blocks: also every outer variable they read
        self.outputs = Variables(outputs)
        self.attrs = attrs
        self.source = source
        self.scope = block.program.scope
        self.role = block.program.role
        self.blocks: tuple[Block, ...] = ()  # a loop's step, a condition's branches
        self.body: Body | None = None
        self.forward: Operator | None = None  # the op that this one was generated for
        self.backward: BackwardPass | None = None  # the pass that generated it
        self.origin: Operator | None = None  # the op that this one recomputes or was lowered from
        for output in self.outputs:
            output.op = self

    @property
    def type(self) -> str:
        return self.definition.type

    def adopt(self, blocks: Sequence[Block]) -> None:
        self.blocks = tuple(blocks)
        for block in blocks:
            block.owner = self

    def sizes_decided(self) -> list[Dim]:
        """The run-time sizes that this op gives a value, such as a while loop's trip count."""
        if self.blocks:
            return [self.attrs["length"]] if self.type == "while_loop" else []
        sizes = [size for output in self.outputs for size in output.shape if type(size) is Dim]
        unknown = [size for size in dict.fromkeys(sizes) if size.is_unknown]
        if not unknown or self.body:
            return []
        given = set(names_in((*(v.shape for v in self.inputs), *self.attrs.values())))
        return [size for size in unknown if size not in given]

    def __repr__(self) -> str:
        return f"<{show_op(self)}>"


class Block:
    """Ops in execution order. They may read variables of the enclosing blocks."""

    def __init__(self, program: Program, idx: int, parent: Block | None) -> None:
        self.program = program
        self.idx = idx
        self.parent = parent
        self.ops: list[Operator] = []
        self.inputs: list[Variable] = []
        self.outputs: list[Variable] = []
        self.owner: Operator | None = None  # the loop or condition that runs this block
        self.forward: Block | None = None  # the block that this one is the gradient of

    @property
    def vars(self) -> dict[str, Variable]:
        return {name: v for name, v in self.program.variables.items() if v.block is self}

    def add_variable(self, name: str, type: Type, kind: Kind = "result") -> Variable:
        """Declare a variable. A name in use gets a suffix."""
        variable = Variable(self, name, type, kind)
        self.program.register(variable)
        return variable

    def add_constant(self, array: Array, dtype: DType) -> Variable:
        program = self.program
        name = program.fresh_name("constant")
        variable = program.blocks[0].add_variable(name, Type(array.shape, dtype), "constant")
        variable.stored = array
        return variable

    def add_input(self, name: str, type: Type) -> Variable:
        self.inputs.append(self.add_variable(name, type, "input"))
        return self.inputs[-1]

    def add_results(self, stem: str, types: Sequence[Type]) -> list[Variable]:
        """Variables for one op's outputs: `tanh_3`, or `split_0.0`, `split_0.1` and so on."""
        name = self.program.fresh_name(stem)
        if len(types) == 1:
            return [self.add_variable(name, types[0])]
        return [self.add_variable(f"{name}.{i}", type) for i, type in enumerate(types)]

    def append(
        self,
        definition: OpDef,
        inputs: Iterable[Variable],
        outputs: Iterable[Variable],
        attrs: Attrs,
        source: Source,
    ) -> Operator:
        """Add an op as given. Calling an op's definition also checks it and infers its outputs."""
        op = Operator(self, definition, inputs, outputs, attrs, source)
        self.ops.append(op)
        self.program.changed(self.ops.pop)
        return op

    def lineage(self) -> list[Block]:
        """This block and those around it, innermost first."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    def walk(self) -> Iterator[Operator]:
        """Every op here and in the sub-blocks, each before the ops inside it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def outer_reads(self) -> list[Variable]:
        """The variables of other blocks that this block reads, in order of first use."""
        read = [v for op in self.ops for v in op.inputs] + self.outputs
        return [v for v in dict.fromkeys(read) if v.block is not self]

    def __repr__(self) -> str:
        return f"<block {self.idx}: {len(self.ops)} ops>"
