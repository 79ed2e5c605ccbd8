"""A program as its protobuf message."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
from google.protobuf.message import Error as ProtobufError

from fluidnb.program import (
    Array,
    Attrs,
    BackwardPass,
    Block,
    Body,
    Dim,
    FileError,
    Program,
    Scratch,
    Size,
    Source,
    Type,
    Variable,
)
from fluidnb.program.journal import collector_paused
from fluidnb.program.types import to_host
from fluidnb.registry import OpDef
from fluidnb.storage import program_pb2 as pb
from fluidnb.storage.naming import name_of
from fluidnb.storage.validation import DECLARED, dtype_named


@collector_paused()
def encode(program: Program) -> tuple[bytes, list[Array]]:
    """The message, and the bytes of the arrays, which stay outside it: it holds at most 2 GB."""
    if program.current_block is not program.blocks[0]:
        raise FileError("A program cannot be saved from inside a step or a branch.")
    try:
        writer = _Writer(program)
        return writer.message.SerializeToString(deterministic=True), writer.arrays
    except (ProtobufError, ValueError, RecursionError) as cause:
        raise FileError(f"The program cannot be saved: {cause}.") from cause


def _leaves(root: Block) -> list[Variable]:
    """What a graph declares. A body's program also holds the constants of ops that were pruned."""
    declared = [v for v in root.program.variables.values() if v.kind in DECLARED]
    if not isinstance(root.program, Scratch):
        return declared
    read = {*root.outputs, *(v for op in root.ops for v in op.inputs)}
    return [v for v in declared if v in read]


class _Numbers(dict[Any, int]):
    def add(self, key: object) -> int:
        return self.setdefault(key, len(self))

    def of(self, keys: Iterable[object]) -> list[int]:
        return [self[key] for key in keys]


class _Writer:
    def __init__(self, program: Program) -> None:
        counters = {stem: count for stem, count in program.counters.items() if count}
        self.message = pb.Program(seed=program.seed, runs=program.runs, counters=counters)
        self.arrays: list[Array] = []
        self.sizes, self.types, self.bodies = _Numbers(), _Numbers(), _Numbers()
        self._sources: dict[tuple[str, int], pb.Source] = {}
        self._op_types: dict[OpDef, pb.OpType] = {}
        self.passes = _Numbers((record, n) for n, record in enumerate(program.passes))
        graph = _GraphWriter(self, program.blocks[0], self.message.graph)
        for record in program.passes:
            graph.backward(record, self.message.passes.add())

    def source(self, source: Source) -> pb.Source:
        if (key := (source.file, source.line)) not in self._sources:
            place = source.place.encode(errors="replace")  # a file's name need not be UTF-8
            self._sources[key] = pb.Source(place=place.decode(), line=source.line or 0)
        return self._sources[key]

    def op_type(self, definition: OpDef, source: Source) -> pb.OpType:
        if definition not in self._op_types:
            self._op_types[definition] = pb.OpType(**name_of(definition, source)._asdict())
        return self._op_types[definition]

    def size(self, size: Size) -> int:
        if size not in self.sizes:
            self.message.sizes.append(self._size(size))
        return self.sizes.add(size)

    def _size(self, size: Size) -> pb.Size:
        if isinstance(size, int):
            return pb.Size(number=size)
        if size.is_name:
            return pb.Size(name=str(size))
        operands: Sequence[Size]
        if size.call is not None:
            form, operands = "minimum" if size.call[0] == "min" else "quotient", size.call[1:]
        elif len(size.terms) > 1:
            form, operands = "sum", [n * prod(factors) for factors, n in size.terms.items()]
        else:
            ((factors, n),) = size.terms.items()
            form, operands = "product", [n, *factors]
        fields: Any = {form: pb.Size.Operands(sizes=[*map(self.size, operands)])}
        return pb.Size(**fields)

    def type(self, type: Type) -> int:
        if type not in self.types:
            self.message.types.add(dtype=type.dtype.name, shape=[*map(self.size, type.shape)])
        return self.types.add(type)

    def array(self, array: Array) -> int:
        dtype = dtype_named("float64" if array.dtype == np.longdouble else array.dtype.name)
        flat = np.ascontiguousarray(array, dtype.newbyteorder("<")).reshape(-1)
        self.message.arrays.append(self.type(Type(array.shape, dtype)))
        self.arrays.append(flat.view(np.uint8))
        return len(self.arrays) - 1

    def body(self, body: Body) -> int:
        if body not in self.bodies:
            source = body.source and self.source(body.source)
            message = pb.Body(reads=body.reads, writes=body.writes, source=source)
            _GraphWriter(self, body.block, message.graph)
            self.message.bodies.append(message)
        return self.bodies.add(body)

    def attrs(self, attrs: Attrs, op: str) -> list[pb.Attribute]:
        messages = []
        for name, value in attrs.items():
            try:
                messages.append(pb.Attribute(name=name, value=self._value(value, op)))
            except (TypeError, ValueError) as cause:
                raise FileError(
                    f"The attribute `{name}` of `{op}` cannot be saved: {cause}.",
                    "A file holds numbers, text, dtypes, arrays, and tuples and dicts of them. "
                    "Move anything else into the kernel.",
                ) from None
        return messages

    def _value(self, value: Any, op: str) -> pb.Value:
        match value:
            case None:
                return pb.Value()
            case bool():
                return pb.Value(boolean=value)
            case int():
                return pb.Value(integer=value) if value < 2**63 else pb.Value(large_integer=value)
            case float():
                return pb.Value(real=value)
            case Dim():
                return pb.Value(size=self.size(value))
            case str():
                return pb.Value(text=value)
            case np.dtype():
                return pb.Value(dtype=dtype_named(value.name).name)
            case type() if issubclass(value, np.generic):
                return pb.Value(scalar_type=dtype_named(np.dtype(value).name).name)
            case np.ndarray():
                return pb.Value(array=self.array(value))
            case tuple() if type(value) is tuple:
                return pb.Value(tuple=pb.Value.Items(items=[self._value(v, op) for v in value]))
            case slice():
                parts = [self._value(v, op) for v in (value.start, value.stop, value.step)]
                return pb.Value(slice=pb.Value.Items(items=parts))
            case dict():
                return pb.Value(dict=pb.Value.Entries(entries=self.attrs(value, op)))
            case _ if value is Ellipsis:
                return pb.Value(ellipsis=True)
        raise TypeError(f"it holds a {type(value).__name__}")


class _GraphWriter:
    """Links that lead out of the graph, as those of a body's ops do, are left out."""

    def __init__(self, tables: _Writer, root: Block, message: pb.Graph) -> None:
        self.tables = tables
        self.variables, self.ops, self.blocks = _Numbers(), _Numbers(), _Numbers()
        message.declared.extend(map(self._variable, _leaves(root)))
        self._block(root, message.block)

    def _variable(self, variable: Variable) -> pb.Variable:
        stored = variable.stored
        message = pb.Variable(
            name=variable.name,
            type=self.tables.type(variable.type),
            kind=variable.kind.upper(),
            stop_gradient=bool(variable.stop_gradient),
            weak=variable.weak,
            label=variable.label,
            origin=self.variables.get(variable.origin),
            array=None if stored is None else self.tables.array(to_host(stored)),
            initial_digest=variable.program.declarations.get(variable.name),
        )
        self.variables.add(variable)
        return message

    def _block(self, block: Block, message: pb.Block) -> None:
        message.index = block.idx
        if block.forward in self.blocks:
            message.forward = self.blocks[block.forward]
        message.inputs.extend(map(self._variable, block.inputs))
        for op in block.ops:
            added = message.ops.add(
                type=self.tables.op_type(op.definition, op.source),
                inputs=self.variables.of(op.inputs),
                attrs=self.tables.attrs(op.attrs, op.type),
                body=op.body and self.tables.body(op.body),
                role=op.role.upper(),
                scope=op.scope,
                source=self.tables.source(op.source),
                forward=self.ops.get(op.forward),
                origin=self.ops.get(op.origin),
                backward=self.tables.passes.get(op.backward),
            )
            for inner in op.blocks:
                self._block(inner, added.blocks.add())
            added.outputs.extend(map(self._variable, op.outputs))
            self.ops.add(op)
        message.outputs.extend(self.variables.of(block.outputs))
        self.blocks.add(block)

    def backward(self, record: BackwardPass, message: pb.BackwardPass) -> None:
        variables, ops, tables = self.variables, self.ops, self.tables
        message.loss, message.block = variables[record.loss], self.blocks[record.block]
        message.superseded = record.superseded
        message.source.CopyFrom(tables.source(record.source))
        message.reach.extend(sorted(variables.of(record.reach)))
        message.path.extend(sorted(variables.of(record.path)))
        for v, gradient in record.gradients.items():
            message.gradients.add(variable=variables[v], gradient=variables[gradient])
        for v, shares in record.contributions.items():
            for use, share in shares:
                message.contributions.add(
                    variable=variables[v], gradient=variables[share], use=ops.get(use)
                )
        for rule in record.rules:
            message.rules.add(
                type=tables.op_type(rule.definition, record.source),
                inputs=[*map(tables.type, rule.inputs)],
                outputs=[*map(tables.type, rule.outputs)],
                attrs=tables.attrs(rule.attrs, rule.definition.type),
                digest=rule.digest,
                overridden=rule.overridden,
            )
        for kind, op, added, reason in record.log:
            message.log.add(kind=kind, op=ops.get(op), added=ops.of(added), reason=reason)
