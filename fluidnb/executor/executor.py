"""The Executor: feeds in, fetches out, and updates stored all together or not at all."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

from fluidnb import ops
from fluidnb.executor.devices import Device, find_device
from fluidnb.executor.feeding import Feed, read_feed
from fluidnb.executor.lowering import Options
from fluidnb.executor.plan import Plan, needed_ops
from fluidnb.program import Array, FeedError, Program, Variable
from fluidnb.program.program import require_visible
from fluidnb.program.types import to_host
from fluidnb.program.variable import Variables
from fluidnb.registry.definition import Epoch

_PLANS_PER_PROGRAM = 64


class Executor:
    """Runs programs on NumPy (`device="cpu"`) or on CuPy (`"cuda"`, `"cuda:1"`)."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self._device = find_device(device)

    def run(
        self,
        program: Program,
        feed: Feed | None = None,
        fetch_list: Iterable[Variable | str] | None = None,
        training: bool | None = None,
    ) -> list[Array]:
        """Compute the fetches, and only what they need, as arrays that later runs never alter.

        Parameters change only if an update is fetched; the other fetches see them as they were.
        By default, dropout and batch norm train exactly when a gradient or an update is fetched.
        """
        plan = self.plan(program, fetch_list, training)
        fed = read_feed(program, feed)
        xp, tracked, writes = self._device.xp, plan.lowered.tracked, plan.lowered.writes
        averages: dict[Variable, Any] = {}
        taps = [partial(_track, self._device, averages, *entry) for entry in tracked]
        with self._device.active():
            values = plan.run(fed, taps)
            for place, value in enumerate(values):
                values[place] = xp.asarray(value) if plan.is_private(place) else xp.array(value)
            count = len(values) - len(writes)
            results = [to_host(value) for value in values[:count]]
        _store([*zip(writes, values[count:], strict=True), *averages.items()])
        program.runs += plan.is_random
        return results

    def plan(
        self,
        program: Program,
        fetch_list: Iterable[Variable | str] | None = None,
        training: bool | None = None,
    ) -> Plan:
        """The plan that `run` uses. It is made once for each program and fetch list."""
        if not isinstance(program, Program):
            raise FeedError(
                f"run takes a Program first, but got {type(program).__name__}.",
                "Write `exe.run(program, feed=..., fetch_list=[...])`.",
            )
        items = [fetch_list] if isinstance(fetch_list, str | Variable) else fetch_list or ()
        fetches = [program.find(item, "fetch_list", FeedError) for item in items]
        if (plans := program.cache.get(Executor)) is None:
            plans = program.cache[Executor] = lru_cache(_PLANS_PER_PROGRAM)(partial(_plan, program))
        plan: Plan = plans(Variables(fetches), training, self._device, Epoch.replacements)
        plan.require_fresh()
        return plan


def _plan(
    program: Program, fetches: Variables, training: bool | None, device: Device, replacements: int
) -> Plan:
    for variable in fetches:
        require_visible(variable, program.blocks[0], "A fetch")
    if training is None:
        training = any(op.role != "forward" for op in needed_ops(program, fetches))
    plan = Plan(program, fetches, Options(bool(training)), device)
    for variable, count in Counter(plan.lowered.writes).items():
        if count > 1:
            raise FeedError(
                f"Two of the fetched updates write `{variable.name}`.",
                "Fetch them in separate runs, or give each optimizer its own parameter_list.",
            )
    return plan


def _track(
    device: Device,
    averages: dict[Variable, Any],
    state: Variable,
    momentum: float,
    steps: tuple[int, ...],
    sample: Any,
) -> Any:
    assert ops.track.kernel is not None
    average = averages[state] if state in averages else device.resident(state)
    averages[state] = device.xp.asarray(
        ops.track.kernel(device.xp, average, sample, momentum=momentum)
    )
    return sample


def _store(writes: list[tuple[Variable, Any]]) -> None:
    try:
        for variable, value in writes:
            variable.stored = value
    except KeyboardInterrupt:  # half an update would be worse than a late stop
        _store(writes)
        raise
