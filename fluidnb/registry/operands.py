"""Operands become variables of the dtypes that an op computes in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidnb.program import Dim, DType, Program, Variable, hooks
from fluidnb.program.types import BOOL, INT64, as_array, as_dtype, convert


def as_variable(operand: Any, program: Program, dtype: DType | None = None) -> Variable:
    """Any operand as a variable; of `dtype`, if that is given."""
    if isinstance(operand, Dim):
        with program:
            operand = hooks.ops.size_value(size=operand)
    if isinstance(operand, Variable):
        if dtype is None or operand.dtype == dtype:
            return operand
        if operand.kind == "constant" and operand.weak and dtype.kind == "f":
            return as_variable(operand.stored, program, dtype)  # rounded once, from the original
        cast: Variable = hooks.ops.cast(operand, dtype)
        cast.weak = cast.is_float and (operand.weak or not operand.is_float)
        return cast
    array = as_array(operand, "An operand").copy()
    if dtype is None:
        dtype = program.default_float if array.dtype.kind == "f" else as_dtype(array.dtype)
    if dtype.kind != "f":
        array = convert(array, dtype, "An operand")
    constant = program.current_block.add_constant(array, dtype)
    constant.weak = constant.is_float
    return constant


def adopted_float(operands: Sequence[Any], program: Program) -> DType:
    """The dtype of the float variables among `operands`, which everything else adopts."""
    floats = [v for v in operands if isinstance(v, Variable) and v.is_float]
    dtypes = [v.dtype for v in floats if not v.weak] or [v.dtype for v in floats]
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=program.default_float)


def promote(operands: Sequence[Any], program: Program, how: str) -> list[Variable]:
    if how == "none":
        return [as_variable(operand, program) for operand in operands]
    dtypes = [_dtype_of(operand) for operand in operands]
    common = adopted_float(operands, program)
    if how == "floats":
        return [
            as_variable(operand, program, common if dtype.kind == "f" else None)
            for operand, dtype in zip(operands, dtypes, strict=True)
        ]
    if how == "all" and all(dtype.kind != "f" for dtype in dtypes):
        # As in NumPy, a Python integer does not widen the array that it meets.
        pairs = zip(operands, dtypes, strict=True)
        common = np.result_type(BOOL, *(o if type(o) is int else dtype for o, dtype in pairs))
    return [as_variable(operand, program, common) for operand in operands]


def _dtype_of(operand: Any) -> DType:
    if isinstance(operand, Variable):
        return operand.dtype
    return INT64 if isinstance(operand, Dim) else as_array(operand, "An operand").dtype
