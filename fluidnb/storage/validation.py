"""Checking that a loaded program is one that building could have made.

Later layers trust a program's structure, so every promise that building keeps is checked here.
A user's kernel is not run: the executor checks what it returns against the saved types.
"""

import inspect
from collections.abc import Iterable, Sequence
from functools import cache
from types import NoneType
from typing import Any

import numpy as np

from fluidnb import ops
from fluidnb.control_flow import Loop, LoopDef
from fluidnb.control_flow.nesting import captured, require_fixed_sizes
from fluidnb.program import (
    Block,
    Body,
    Dim,
    DType,
    Error,
    FileError,
    Operator,
    Program,
    Scratch,
    Shape,
    Type,
    Variable,
)
from fluidnb.program.dims import MAX_RANK
from fluidnb.program.types import BOOL
from fluidnb.registry import OpDef
from fluidnb.registry.applying import infer
from fluidnb.storage import limits

DECLARED = ("data", "parameter", "state", "constant")

_DTYPE_NAMES = {np.dtype(code).name for code in "?bhiqBHIQefdFD"}

# What an attribute of a built-in op may hold, by its annotation in the kernel.
_KINDS: list[tuple[object, tuple[type, ...]]] = [
    (float, (int, float, Dim, NoneType)),
    (int, (int, Dim, NoneType)),
    (bool, (int,)),
    (str, (str,)),
    (DType, (np.dtype,)),
]


def require(holds: object, promise: str) -> None:
    if not holds:
        raise FileError(f"It breaks the rule that {promise}.")


def dtype_named(name: str) -> DType:
    if name not in _DTYPE_NAMES:
        raise ValueError(f"{name!r} is not a numeric dtype")
    return np.dtype(name)


def validate(program: Program) -> None:
    top = program.blocks[0]
    require(not top.inputs and not top.outputs, "block 0 has no inputs or outputs")
    _Validator(program).graph(program)
    for record in program.passes:
        shares = [(v, c.gradient) for v, uses in record.contributions.items() for c in uses]
        pairs = [*record.gradients.items(), *shares]
        require(all(v.type == g.type for v, g in pairs), "a gradient has its variable's type")


class _Validator:
    def __init__(self, program: Program) -> None:
        self.scratch = Scratch(program)
        self.inlined: dict[Body, int] = {}  # how many ops each body comes to
        self.heights: dict[Body, int] = {}

    def graph(self, program: Program, depth: int = 0) -> None:
        limits.BODY_DEPTH.check(depth)
        for variable in program.variables.values():
            _check_variable(variable)
        for block in program.blocks:
            visible = block.lineage()
            for variable in (*block.outputs, *(v for op in block.ops for v in op.inputs)):
                if variable.block not in visible:
                    require(False, f"`{variable.name}` is read only inside its own block")
        for op in program.blocks[0].walk():
            if op.body is not None:
                self._body(op.body, depth + 1)
            try:
                self._operator(op)
            except Exception as cause:  # a shape rule can fail in any way on a wrong attribute
                problem = cause.problem if isinstance(cause, Error) else repr(cause)
                raise FileError(
                    f"Its `{op.type}` op ({op.source}) is invalid. {problem}"
                ) from cause

    def _body(self, body: Body, depth: int) -> None:
        if body in self.inlined:
            return
        variables = body.block.program.variables.values()
        require(not any(v.kind in DECLARED[:3] for v in variables), "a body reads only its inputs")
        self.graph(body.block.program, depth)
        inner = [op.body for op in body.block.walk()]
        self.inlined[body] = sum(self.inlined[b] if b else 1 for b in inner)
        self.heights[body] = 1 + max((self.heights[b] for b in inner if b), default=0)
        limits.OPS.check(self.inlined[body])  # bodies share the bodies inside them
        limits.BODY_DEPTH.check(self.heights[body])

    def _operator(self, op: Operator) -> None:
        definition = op.definition
        is_grad_op = definition.forward is not None and not definition.has_blocks
        require(op.outputs, "an op has an output")
        require(bool(op.blocks) == definition.has_blocks, "only loops and conditions have blocks")
        require((op.body is not None) == is_grad_op, "only grad ops have a body, and all do")
        if op.body is not None:
            _check_grad_op(op, op.body)
        elif op.blocks:
            operands = _check_loop(op) if isinstance(definition, LoopDef) else _check_condition(op)
            require({*op.inputs[operands:]} >= {*captured(op.blocks)}, "it lists what it captures")
            for block in op.blocks:
                require_fixed_sizes(block)
        elif definition is ops.update:
            _check_update(op)
        else:
            _check_signature(op)
            if definition.builtin:
                _check_operands(op)
                self._check_results(op)

    def _check_results(self, op: Operator) -> None:
        expected, _ = infer(op.definition, op.inputs, op.attrs, self.scratch)
        require(len(expected) == len(op.outputs), f"it has {len(expected)} output(s)")
        for type, output in zip(expected, op.outputs, strict=True):
            if type == output.type:
                continue
            # What the rule leaves open: sizes decided at run time, and floats made from integers.
            decided = op.sizes_decided()
            pairs = zip(type.shape, output.shape, strict=True)
            shape = tuple(b if b in decided and _is_unknown(a) else a for a, b in pairs)
            is_open = type.dtype.kind == "f" and not any(v.is_float for v in op.inputs)
            is_open &= output.is_float and not op.definition.primitive
            allowed = Type(shape, output.dtype if is_open else type.dtype)
            require(output.type == allowed, f"`{output.name}` is {type}, not {output.type}")


def _is_unknown(size: object) -> bool:
    return isinstance(size, Dim) and size.is_unknown


def _check_variable(v: Variable) -> None:
    sound = v.dtype.kind != "c" and v.ndim <= MAX_RANK
    sound &= all(isinstance(size, Dim) or size >= 0 for size in v.shape)
    if v.kind == "data":
        sound &= all(isinstance(s, int) or (s.is_name and not s.is_unknown) for s in v.shape)
    if v.kind in DECLARED[1:]:
        is_rounded = v.kind == "constant" and v.is_float  # on use, from any real dtype
        sound &= v.stored is not None and v.stored.shape == v.shape
        sound = sound and (v.stored.dtype.kind != "c" if is_rounded else v.stored.dtype == v.dtype)
        sound &= v.is_float or v.kind != "parameter"
    else:
        sound &= v.stored is None
    if not sound:
        raise FileError(f"The {v.kind} `{v.name}`, {v.type}, has an invalid type or value.")


def _check_signature(op: Operator) -> None:
    """An attribute that the op has gained since the file was saved takes its default."""
    definition = op.definition
    # A user's op may have been given its last named inputs as attributes.
    named = [n for n in definition.input_names if definition.builtin or n not in op.attrs]
    fits = len(op.inputs) >= len(named) if definition.variadic else len(op.inputs) == len(named)
    op.attrs = definition.defaults | op.attrs
    known = {*definition.defaults, *(() if definition.builtin else definition.input_names)}
    fits &= definition.takes_any_attribute or known.issuperset(op.attrs)
    if not fits or any(value is inspect.Parameter.empty for value in op.attrs.values()):
        given = [name for name, value in op.attrs.items() if value is not inspect.Parameter.empty]
        raise FileError(
            f"It has {len(op.inputs)} input(s) and the attributes ({', '.join(given)}), but the "
            f"op is now defined as {definition.type}{definition.__signature__}."
        )


@cache
def _attribute_kinds(definition: OpDef) -> dict[str, tuple[type, ...]]:
    parameters = definition.__signature__.parameters
    return {
        name: kinds
        for name in definition.defaults
        for annotation, kinds in _KINDS
        if parameters[name].annotation == annotation
    }


def _check_operands(op: Operator) -> None:
    definition = op.definition
    for name, kinds in _attribute_kinds(definition).items():
        require(isinstance(op.attrs[name], kinds), f"`{name}` is of the kind that the op takes")
    operands = op.inputs[definition.conditions :]
    if definition.promote == "to_float":
        require(all(v.is_float for v in operands), "its inputs are floats")
    if definition.promote != "none":
        promoted = {v.dtype for v in operands if v.is_float or definition.promote != "floats"}
        require(len(promoted) <= 1, "its inputs have one dtype")


def _types(variables: Iterable[Variable]) -> list[tuple[Shape, DType]]:
    return [(v.shape, v.dtype) for v in variables]


def _check_grad_op(op: Operator, body: Body) -> None:
    require(_types(op.inputs) == _types(body.block.inputs), "it has its body's inputs")
    require(_types(op.outputs) == _types(body.block.outputs), "it has its body's outputs")
    require(len(body.reads) == len(op.inputs), "its body says what each input is")
    require(len(body.writes) == len(op.outputs), "its body says what each output is")
    if (forward := op.forward) is not None:
        values = _types((*forward.outputs, *forward.outputs, *forward.inputs))
        require(forward.definition.grad_op is op.definition, "it is its forward op's grad op")
        require([values[i] for i in body.reads] == _types(op.inputs), "it reads that op's values")
        require(max(body.writes) < len(forward.inputs), "it writes that op's gradients")


def _is_condition(variables: Sequence[Variable]) -> bool:
    return len(variables) == 1 and variables[0].dtype == BOOL and variables[0].size == 1


def _check_condition(op: Operator) -> int:
    """Returns how many operands come before the captured variables, as `_check_loop` does."""
    require(len(op.blocks) == 2 and not op.attrs, "it has two branches and no attributes")
    require(_is_condition(op.inputs[:1]), "its first input is one boolean")
    for branch in op.blocks:
        require(not branch.inputs, "a branch has no inputs")
        require(_types(branch.outputs) == _types(op.outputs), "each branch gives its outputs")
    return 1


def _check_loop(op: Operator) -> int:
    is_while = op.type == "while_loop"
    kinds: dict[str, Any] = {"length": (int, Dim), "states": (int,)}
    kinds |= {"max_iterations": (int,)} if is_while else {"reverse": (bool,), "limited": (bool,)}
    require(op.attrs.keys() == kinds.keys(), f"its attributes are {', '.join(kinds)}")
    for name, value in op.attrs.items():
        require(type(value) in kinds[name], f"`{name}` is of the kind that a loop takes")
        require(isinstance(value, Dim) or value >= 0, f"`{name}` is not negative")
    require(len(op.blocks) == 1 + is_while, "it has a step, and a test only if it is a while loop")
    loop = Loop(op)
    states = _types(loop.states)
    require(len(states) == op.attrs["states"], "its step takes every state")
    for group in (loop.initial, loop.next_states, loop.finals):
        require(_types(group) == states, "a state keeps its type")
    for whole, parts in ((loop.sequences, loop.slices), (loop.stacks, loop.results)):
        stacked = [Type((loop.length, *v.shape), v.dtype) for v in parts]
        require(_types(whole) == stacked, "a sequence is its steps' values, stacked over time")
    if loop.limit is not None:
        require(not loop.limit.shape and loop.limit.dtype.kind in "iu", "its limit is an integer")
    if loop.test is not None:
        _check_test(loop, loop.test)
    return len(loop.step.inputs) + (loop.limit is not None)


def _check_test(loop: Loop, test: Block) -> None:
    require(not loop.slices and _is_unknown(loop.length), "a while loop decides its own length")
    require(_types(test.inputs) == _types(loop.states), "its test takes the states")
    require(_is_condition(test.outputs), "its test gives one boolean")


def _check_update(op: Operator) -> None:
    count = len(op.inputs) // 2
    written, following = op.inputs[1 : 1 + count], op.inputs[1 + count :]
    require(op.block is op.block.program.blocks[0], "an update is in block 0")
    require(_types(op.outputs) == _types(op.inputs[:1]), "it returns the loss")
    require(all(v.kind in ("parameter", "state") for v in written), "it writes stored variables")
    require(_types(written) == _types(following), "each keeps its type")
