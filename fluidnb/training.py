"""A small training loop: minibatches, a progress bar and the history of the loss."""

from __future__ import annotations

import math
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fluidnb import ops
from fluidnb.executor import Executor
from fluidnb.executor.feeding import read_feed
from fluidnb.ops.functions import checked_call
from fluidnb.ops.shapes import require_count, require_flag
from fluidnb.program import Array, Error, FeedError, Program, Variable, atomic
from fluidnb.program.declare import state
from fluidnb.program.types import to_host

if TYPE_CHECKING:
    from fluidnb.optimizer import Optimizer

_BATCH = "batch"


class History(list[float]):
    """The loss before each step."""

    def __init__(self) -> None:
        super().__init__()
        self.steps_per_epoch = 1
        self.stopped: str | None = None  # why the loop ended early
        self.feed: dict[str, Any] = {}  # the last step's, to hand to fl.diagnose

    @property
    def epochs(self) -> list[float]:
        """The mean of each epoch's losses."""
        size = self.steps_per_epoch
        return [float(np.mean(self[start : start + size])) for start in range(0, len(self), size)]

    def __repr__(self) -> str:
        course = f", loss {self[0]:.4g} to {self[-1]:.4g}" if self else ""
        return f"<History: {len(self)} steps{course}{f', {self.stopped}' * bool(self.stopped)}>"


class _Batches:
    """A data set, cut along the axis that each data variable names "batch"."""

    def __init__(self, program: Program, feed: Any, batch_size: int | None, shuffle: bool) -> None:
        self.schedules = {}
        if isinstance(feed, Mapping):
            self.schedules = {key: value for key, value in feed.items() if callable(value)}
            feed = {key: value for key, value in feed.items() if not callable(value)}
        fed = read_feed(program, feed)
        self.arrays = fed.arrays
        if batch_size is not None and not fed.sizes.get(_BATCH):
            raise FeedError(
                f'`batch_size` cuts the axis named "{_BATCH}", but the feed has no rows on one.',
                f'Declare the examples as `fl.data("x", ("{_BATCH}", ...))`, and feed them all.',
            )
        self.rows = fed.sizes.get(_BATCH, 0)
        self.size = self.rows if batch_size is None else require_count("batch_size", batch_size)
        self.count = math.ceil(self.rows / self.size) if self.rows else 1
        self.shuffle = require_flag("shuffle", shuffle)

    def epoch(self, seed: int, first_step: int) -> Iterator[dict[str, Any]]:
        order = np.arange(self.rows)
        if self.shuffle and self.count > 1:
            np.random.default_rng([seed, first_step]).shuffle(order)
        for i in range(self.count):
            rows = order[i * self.size : (i + 1) * self.size]
            feed = {v.name: self._rows_of(v, rows) for v in self.arrays}
            yield feed | {key: schedule(first_step + i) for key, schedule in self.schedules.items()}

    def _rows_of(self, variable: Variable, rows: Array) -> Array:
        array = self.arrays[variable]
        for axis, size in enumerate(variable.shape):
            if size == _BATCH and self.count > 1:
                array = array.take(rows, axis)
        return array


@checked_call
def train(
    loss: Variable,
    feed: Mapping[Any, Any] | None = None,
    optimizer: Optimizer | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    executor: Executor | None = None,
    progress: bool = True,
) -> History:
    """Minimise a loss with `optimizer`, or run the update that `minimize` returned.

    `feed` holds the whole data set, which is gone through `epochs` times. `batch_size` cuts it
    along the axes named "batch", in an order that the program's seed decides unless `shuffle` is
    false. A function in the feed is called with the number of steps taken so far, which makes a
    learning-rate schedule. `executor` runs the steps, and `progress` shows a bar.

    It returns each step's loss. Ctrl-C ends the loop early. So does a loss that is NaN or infinite,
    with a warning, and with the parameters as they were when it first went wrong.
    """
    history = History()

    def steps() -> Iterator[float]:
        update = _update_for(loss, optimizer)
        batches = _Batches(update.program, feed, batch_size, shuffle)
        history.steps_per_epoch = batches.count
        yield from _run(update, batches, require_count("epochs", epochs, 0), executor, history)

    running = steps()
    try:
        atomic(next)(running, None)  # a call that fails its first step has added no ops
        if progress:
            _follow(running, len(history), epochs * history.steps_per_epoch)
        for _ in running:  # without a bar, nothing has taken the steps yet
            pass
    except KeyboardInterrupt:
        history.stopped = "interrupted"
    if history and not math.isfinite(history[-1]):
        warnings.warn(
            f"The loss became {history[-1]} at step {len(history) - 1}, so training stopped. "
            "`fl.diagnose(loss, history.feed)` shows why.",
            RuntimeWarning,
            stacklevel=3,
        )
    return history


def _follow(losses: Iterator[float], done: int, total: int) -> None:
    from tqdm import tqdm

    # Text, since a widget is gone when a notebook is reopened. Jupyter paints stderr as a warning.
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    with tqdm(total=total, initial=done, unit="step", file=stream) as bar:
        for loss in losses:
            bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            bar.update()


def _update_for(loss: Variable, optimizer: Any) -> Variable:
    is_update = isinstance(loss, Variable) and loss.op and loss.op.definition is ops.update
    can_minimize = hasattr(optimizer, "minimize") and not isinstance(optimizer, type)
    if not (optimizer is None if is_update else can_minimize):
        raise Error(
            "train takes a loss with an optimizer, or else the update that `minimize` returned.",
            "Write `fl.train(loss, feed, fl.optimizer.Adam(1e-2), epochs=10)`.",
        )
    return loss if is_update else optimizer.minimize(loss)


class _Moment(NamedTuple):
    """What a step started from. Updates replace arrays, so keeping them copies nothing."""

    arrays: dict[Variable, Any]
    runs: int
    feed: dict[str, Any]

    def restore(self, program: Program) -> None:
        program.runs = self.runs
        for variable, array in self.arrays.items():
            variable.stored = array


def _run(
    update: Variable, batches: _Batches, epochs: int, executor: Executor | None, history: History
) -> Iterator[float]:
    executor, program = Executor() if executor is None else executor, update.program
    if not isinstance(executor, Executor):
        raise Error(f"`executor` is an fl.Executor, but got {executor!r}.")
    # The count is state, so a loaded program goes on with the same order and schedule.
    with program.building(scope=()):
        taken = state("train@STEPS", 0, (), "int64")
    kept = [v for v in program.variables.values() if v.kind in ("parameter", "state")]
    recent: deque[_Moment] = deque(maxlen=2)
    for _ in range(epochs):
        for feed in batches.epoch(program.seed, int(taken.value)):
            recent.append(_Moment({v: v.stored for v in kept}, program.runs, feed))
            history.feed, done = feed, len(history)
            try:
                history.append(executor.run(program, feed, [update])[0].item())
                taken.stored = np.asarray(taken.value + 1)
            except (
                KeyboardInterrupt
            ):  # a step is taken, counted and in the history, or none of these
                recent[-1].restore(program)
                del history[done:]
                raise
            if not math.isfinite(history[-1]):
                history.stopped = f"stopped by a loss of {history[-1]}"
                history.feed = _go_back(program, recent)
                return
            yield history[-1]


def _go_back(program: Program, recent: deque[_Moment]) -> dict[str, Any]:
    """Undo the step whose loss was not finite, and the one before if its gradient was not."""
    spoiled = not all(np.isfinite(to_host(array)).all() for array in recent[-1].arrays.values())
    moment = recent[0 if spoiled else -1]
    moment.restore(program)
    return moment.feed
