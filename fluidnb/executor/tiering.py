"""When to compile: once NumPy has spent on a plan about what compiling it would take.

That costs at most twice the best choice in hindsight. Work is counted, never timed, so a rerun
switches at the same step and gives the same numbers.
"""

import functools
import importlib.util
import warnings

from fluidnb.executor.feeding import Fed
from fluidnb.executor.plan import Plan
from fluidnb.program import Error

# A larger plan would hold up a run for over ten seconds, so it stays unfused.
MOST_PRIMITIVES, MOST_ON_GPU = 50_000, 5_000

_TO_START, _PER_PRIMITIVE = 120e6, 0.25e6  # compiling, in nanoseconds
_MOST_PER_RUN = 1 / 12  # of that: a few runs are no proof, however heavy
# Training's count is kept in the program, so that it is saved, and a loaded run goes on alike.
_TRAINING = "training work"


def _threshold(plan: Plan) -> float:
    return _TO_START + _PER_PRIMITIVE * plan.primitives


@functools.cache
def has_compiler() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def can_compile(plan: Plan) -> bool:
    if plan.device.number is not None:
        return plan.primitives <= MOST_ON_GPU
    return plan.primitives <= MOST_PRIMITIVES and has_compiler() and not plan.compiler_failed


def try_compiling(plan: Plan, fed: Fed) -> bool:
    """A program that has run on NumPy must not stop because the compiler cannot take it."""
    try:
        plan.compiled(fed)
    except Error:
        raise
    except Exception as cause:
        plan.compiler_failed = True
        problem = f"Compiling failed, so this program stays on NumPy: {cause!r}"
        warnings.warn(problem, RuntimeWarning, stacklevel=3)
    return not plan.compiler_failed


def is_hot(plan: Plan) -> bool:
    work = plan.program.counters.get(_TRAINING, 0) if plan.lowered.writes else plan.work
    return work >= _threshold(plan) and can_compile(plan)


def count_work(plan: Plan, fed: Fed) -> None:
    work = int(min(plan.cost(fed), _MOST_PER_RUN * _threshold(plan)))
    plan.work += work
    if plan.lowered.writes:
        plan.program.counters[_TRAINING] = plan.program.counters.get(_TRAINING, 0) + work
