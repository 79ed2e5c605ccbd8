"""What generated code calls, other than primitives' kernels."""

from typing import Any, NoReturn

from fluidnb.program import Operator, RunError
from fluidnb.program.dims import evaluate
from fluidnb.program.source import definition_line


def call_users_kernel(xp: Any, op: Operator, sizes: dict[str, int], *inputs: Any) -> list[Any]:
    """Run a kernel that could not be traced. A user's gets copies, as it may write into them."""
    kernel = op.definition.kernel
    assert kernel is not None
    attrs = {name: evaluate(value, sizes) for name, value in op.attrs.items()}
    taken = xp.asarray if op.definition.opaque else xp.array
    result = kernel(xp, *map(taken, inputs), **attrs)
    # The kernel may keep what it returns and write into it on its next call.
    arrays = [taken(a) for a in (result if isinstance(result, tuple | list) else [result])]
    if len(arrays) != len(op.outputs):
        _refuse_result(op, f"{len(arrays)} output(s)", str(len(op.outputs)))
    decided = op.sizes_decided()
    for array, output in zip(arrays, op.outputs, strict=True):
        sizes.update(
            (s, n) for s, n in zip(output.shape, array.shape, strict=False) if s in decided
        )
        if array.ndim != output.ndim or array.shape != evaluate(output.shape, sizes):
            _refuse_result(op, f"shape {array.shape}", str(output.type))
        if array.dtype.kind not in ("biuf" if output.is_float else "biu"):
            _refuse_result(op, f"dtype {array.dtype}", str(output.type))
    return [a.astype(v.dtype, copy=False) for a, v in zip(arrays, op.outputs, strict=True)]


def _refuse_result(op: Operator, found: str, declared: str) -> NoReturn:
    raise RunError(
        f"its kernel ({definition_line(op.definition.kernel)}) returned {found}, but {declared} "
        "was expected",
        "Mend the kernel, or say what it returns with `@fl.op(shape=...)`. If the op's "
        "definition has changed, build the program again.",
    )


def refuse_to_go_on(limit: int) -> NoReturn:
    raise RunError(
        f"its test still holds after {limit:,} iterations, the limit",
        "Check that the body changes what the test reads, or raise `max_iterations`.",
    )


class LeaveToNumpy(Exception):
    """Compiled code met an empty array or an index out of range.

    The unfused path, on NumPy or CuPy, runs it or says why not.
    """
