"""A program to its protobuf message and back. No other module knows of protobuf."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, TypeVar, get_args

import numpy as np
from google.protobuf.message import DecodeError, EncodeError

from fluidnb.program import (
    Array,
    Attrs,
    BackwardPass,
    Block,
    Body,
    Dim,
    FileError,
    Operator,
    Program,
    Scratch,
    Size,
    Source,
    Type,
    Variable,
)
from fluidnb.program.dims import as_size, smaller
from fluidnb.program.journal import collector_paused
from fluidnb.program.passes import Contribution, Decision, DecisionKind, RuleUse
from fluidnb.program.types import to_host
from fluidnb.registry import OpDef
from fluidnb.storage import program_pb2 as pb
from fluidnb.storage.naming import OpName, definitions_of, name_of
from fluidnb.storage.validation import DECLARED, dtype_named, require, validate

T = TypeVar("T")


@collector_paused()
def encode(program: Program) -> tuple[bytes, list[memoryview]]:
    """The message, and the bytes of the arrays, which stay outside it: it holds at most 2 GB."""
    if program.current_block is not program.blocks[0]:
        raise FileError("A program cannot be saved from inside a step or a branch.")
    try:
        writer = _Writer(program)
        return writer.message.SerializeToString(deterministic=True), writer.arrays
    except (EncodeError, ValueError) as cause:
        raise FileError(f"The program cannot be saved: {cause}.") from cause


@collector_paused()
def decode(message: bytes, arrays: memoryview) -> Program:
    try:
        program = _Reader(pb.Program.FromString(message), arrays).program
    except (DecodeError, ValueError) as cause:
        raise FileError(f"Its message is invalid: {cause}.") from cause
    validate(program)
    return program


def _leaves(root: Block) -> list[Variable]:
    """What a graph declares. A body's program also holds the constants of ops that were pruned."""
    declared = [v for v in root.program.variables.values() if v.kind in DECLARED]
    if not isinstance(root.program, Scratch):
        return declared
    read = {*root.outputs, *(v for op in root.ops for v in op.inputs)}
    return [v for v in declared if v in read]


def _source(source: Source) -> pb.Source:
    return pb.Source(place=source.place, line=source.line or 0)


class _Numbers(dict[Any, int]):
    def add(self, key: object) -> int:
        return self.setdefault(key, len(self))

    def of(self, keys: Iterable[object]) -> list[int]:
        return [self[key] for key in keys]


class _Writer:
    def __init__(self, program: Program) -> None:
        counters = {stem: count for stem, count in program.counters.items() if count}
        self.message = pb.Program(seed=program.seed, runs=program.runs, counters=counters)
        self.arrays: list[memoryview] = []
        self.sizes, self.types, self.bodies = _Numbers(), _Numbers(), _Numbers()
        self.passes = _Numbers((record, n) for n, record in enumerate(program.passes))
        graph = _GraphWriter(self, program.blocks[0], self.message.graph)
        for record in program.passes:
            graph.backward(record, self.message.passes.add())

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
        self.arrays.append(flat.view(np.uint8).data)
        return len(self.arrays) - 1

    def body(self, body: Body) -> int:
        if body not in self.bodies:
            source = body.source and _source(body.source)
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
                type=pb.OpType(**name_of(op.definition, op.source)._asdict()),
                inputs=self.variables.of(op.inputs),
                attrs=self.tables.attrs(op.attrs, op.type),
                body=op.body and self.tables.body(op.body),
                role=op.role.upper(),
                scope=op.scope,
                source=_source(op.source),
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
        message.source.CopyFrom(_source(record.source))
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
                type=pb.OpType(**name_of(rule.definition, record.source)._asdict()),
                inputs=[*map(tables.type, rule.inputs)],
                outputs=[*map(tables.type, rule.outputs)],
                attrs=tables.attrs(rule.attrs, rule.definition.type),
                digest=rule.digest,
                overridden=rule.overridden,
            )
        for kind, op, added, reason in record.log:
            message.log.add(kind=kind, op=ops.get(op), added=ops.of(added), reason=reason)


class _Table(list[T]):
    def __init__(self, what: str) -> None:
        self._what = what

    def at(self, number: int) -> T:
        if number >= len(self):
            raise FileError(f"It refers to {self._what} {number} before defining it.")
        return self[number]

    def of(self, numbers: Iterable[int]) -> list[T]:
        return [self.at(number) for number in numbers]

    def link(self, message: Any, field: str) -> T | None:
        return self.at(getattr(message, field)) if message.HasField(field) else None


def _name(message: pb.OpType) -> OpName:
    return OpName(message.name, message.order, message.custom)


def _names(block: pb.Block) -> Iterator[OpName]:
    for op in block.ops:
        yield _name(op.type)
        for inner in op.blocks:
            yield from _names(inner)


class _Reader:
    def __init__(self, message: pb.Program, content: memoryview) -> None:
        graphs = [message.graph, *(body.graph for body in message.bodies)]
        names = {name for graph in graphs for name in _names(graph.block)}
        names.update(_name(rule.type) for record in message.passes for rule in record.rules)
        self.definitions: dict[OpName, OpDef] = definitions_of(names)
        self.program = program = Program(message.seed)
        program.runs, program.counters = message.runs, dict(message.counters)
        self.sizes: _Table[Size] = _Table("size")
        self.types: _Table[Type] = _Table("type")
        self.arrays: _Table[Array] = _Table("array")
        self.bodies: _Table[Body] = _Table("body")
        self.generated: list[tuple[Operator, int]] = []
        for size in message.sizes:
            self.sizes.append(self._size(size))
        for type in message.types:
            self.types.append(Type(tuple(self.sizes.of(type.shape)), dtype_named(type.dtype)))
        self._read_arrays(self.types.of(message.arrays), content)
        for body in message.bodies:
            block = _GraphReader(self, Scratch(program), body.graph).root
            source = Source(body.source.place, body.source.line)
            written = source if body.HasField("source") else None
            self.bodies.append(Body(block, tuple(body.reads), tuple(body.writes), written))
        graph = _GraphReader(self, program, message.graph)
        passes: _Table[BackwardPass] = _Table("backward pass")
        passes += map(graph.backward, message.passes)
        program.passes = list(passes)
        for op, number in self.generated:
            op.backward = passes.at(number)

    def _size(self, message: pb.Size) -> Size:
        form = message.WhichOneof("form") or "number"
        if form == "number":
            return message.number
        if form == "name":
            if message.name.startswith(Scratch.SIZE_PREFIX):  # unique in a process, not in a file
                return Scratch().fresh_size()
            is_unknown = message.name.startswith("?") and message.name[1:].isdigit()
            return Dim(message.name) if is_unknown else as_size(message.name)
        operands = self.sizes.of(getattr(message, form).sizes)
        if form in ("sum", "product"):
            size: Size = sum(operands) if form == "sum" else prod(operands)
        else:
            require(len(operands) == 2, f"a {form} of sizes has two operands")
            require(form == "minimum" or operands[1] != 0, "no size is divided by zero")
            size = smaller(*operands) if form == "minimum" else operands[0] // operands[1]
        require(isinstance(size, Dim), "a computed size holds a name")
        return size

    def _read_arrays(self, types: Sequence[Type], content: memoryview) -> None:
        """Every size is checked against the file's own before anything is allocated."""
        start = 0
        for shape, dtype in types:
            sizes = [size for size in shape if isinstance(size, int) and size >= 0]
            require(len(sizes) == len(shape) <= 64, "an array has a fixed shape")
            end = start + prod(sizes) * dtype.itemsize
            require(end <= len(content), "the arrays fit in the file")
            stored = np.dtype("u1") if dtype.kind == "b" else dtype.newbyteorder("<")
            flat = np.frombuffer(content[start:end], stored)
            self.arrays.append(flat.astype(dtype).reshape(sizes))
            start = end
        require(start == len(content), "the arrays fill the file")

    def attrs(self, messages: Iterable[pb.Attribute]) -> Attrs:
        return {message.name: self._value(message.value) for message in messages}

    def _value(self, message: pb.Value) -> Any:
        match form := message.WhichOneof("form"):
            case None:
                return None
            case "size":
                return self.sizes.at(message.size)
            case "dtype":
                return dtype_named(message.dtype)
            case "scalar_type":
                return dtype_named(message.scalar_type).type
            case "array":
                return self.arrays.at(message.array)
            case "tuple":
                return tuple(map(self._value, message.tuple.items))
            case "slice":
                require(len(message.slice.items) == 3, "a slice has a start, a stop and a step")
                return slice(*map(self._value, message.slice.items))
            case "ellipsis":
                return ...
            case "dict":
                return self.attrs(message.dict.entries)
        return getattr(message, form)


class _GraphReader:
    def __init__(self, tables: _Reader, program: Program, message: pb.Graph) -> None:
        self.tables, self.program, self.root = tables, program, program.blocks[0]
        self.variables: _Table[Variable] = _Table("variable")
        self.ops: _Table[Operator] = _Table("op")
        self.blocks: _Table[Block] = _Table("block")
        for variable in message.declared:
            program.widen_floats(self._variable(variable, self.root, DECLARED))
        self._block(message.block, self.root)
        program.blocks[1:] = sorted(self.blocks[:-1], key=lambda block: block.idx)
        for index, block in enumerate(program.blocks):
            block.idx = index

    def _variable(self, message: pb.Variable, block: Block, kinds: Sequence[str]) -> Variable:
        kind: Any = pb.Variable.Kind.Name(message.kind).lower()
        name = message.name
        require(kind in kinds, f"`{name}` is of the kind {' or '.join(kinds)}")
        require(name and name not in self.program.variables, f"`{name}` names one variable")
        variable = block.add_variable(name, self.tables.types.at(message.type), kind)
        variable.stop_gradient, variable.weak = message.stop_gradient, message.weak
        variable.label = message.label if message.HasField("label") else None
        variable.origin = self.variables.link(message, "origin")
        variable.stored = self.tables.arrays.link(message, "array")
        if kind in ("parameter", "state"):
            self.program.declarations[name] = message.initial_digest
        self.variables.append(variable)
        return variable

    def _block(self, message: pb.Block, block: Block) -> Block:
        block.forward = self.blocks.link(message, "forward")
        block.inputs = [self._variable(v, block, ["input"]) for v in message.inputs]
        for op in message.ops:
            self._operator(op, block)
        block.outputs = self.variables.of(message.outputs)
        self.blocks.append(block)
        return block

    def _operator(self, message: pb.Operator, block: Block) -> None:
        tables = self.tables
        inputs = self.variables.of(message.inputs)
        blocks = [self._block(b, Block(self.program, b.index, block)) for b in message.blocks]
        outputs = [self._variable(v, block, ["result"]) for v in message.outputs]
        source = Source(message.source.place, message.source.line)
        definition = tables.definitions[_name(message.type)]
        op = block.append(definition, inputs, outputs, tables.attrs(message.attrs), source)
        op.adopt(blocks)
        role: Any = pb.Operator.Role.Name(message.role).lower()
        op.role, op.scope, op.body = role, tuple(message.scope), tables.bodies.link(message, "body")
        op.forward, op.origin = self.ops.link(message, "forward"), self.ops.link(message, "origin")
        if message.HasField("backward"):
            tables.generated.append((op, message.backward))
        self.ops.append(op)

    def backward(self, message: pb.BackwardPass) -> BackwardPass:
        variables, ops, tables = self.variables, self.ops, self.tables
        record = BackwardPass(
            variables.at(message.loss),
            frozenset(variables.of(message.reach)),
            frozenset(variables.of(message.path)),
            self.blocks.at(message.block),
            Source(message.source.place, message.source.line),
            {variables.at(g.variable): variables.at(g.gradient) for g in message.gradients},
            superseded=message.superseded,
        )
        for share in message.contributions:
            record.contributions.setdefault(variables.at(share.variable), []).append(
                Contribution(ops.link(share, "use"), variables.at(share.gradient))
            )
        for rule in message.rules:
            inputs, outputs = (tuple(tables.types.of(t)) for t in (rule.inputs, rule.outputs))
            definition, attrs = tables.definitions[_name(rule.type)], tables.attrs(rule.attrs)
            record.rules.append(
                RuleUse(definition, inputs, outputs, attrs, rule.digest, rule.overridden)
            )
        for entry in message.log:
            kind: Any = entry.kind
            require(kind in get_args(DecisionKind), f"`{kind}` is a kind of decision")
            added = tuple(ops.of(entry.added))
            record.log.append(Decision(kind, ops.link(entry, "op"), added, entry.reason))
        return record
