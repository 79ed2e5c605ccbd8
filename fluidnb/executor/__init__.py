"""Running programs: lower to primitives, plan memory, generate code, and call NumPy or CuPy."""

from fluidnb.executor.comparing import Difference, compare_devices
from fluidnb.executor.executor import Executor

__all__ = ["Difference", "Executor", "compare_devices"]
