"""Running programs: lower to primitives, plan memory, generate code, and call NumPy or CuPy."""

from fluidnb.executor.executor import Executor

__all__ = ["Executor"]
