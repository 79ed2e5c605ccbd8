"""Each call that users make, on a model of the usual size and on one ten times as large."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fluidnb as fl
from benchmarks.harness import duration, once, print_table
from benchmarks.workloads.frameworks import built
from benchmarks.workloads.timing import MODELS

# What grows: (model, its usual sizes, its sizes at ten times)
CASES = {
    "Transformer, layers": ("transformer", (4, 16, 32, 2), (4, 16, 32, 20)),
    "Residual MLP, layers": ("deep", (16, 32, 20), (16, 32, 200)),
    "ResNet, batch": ("resnet", (4, 12, 8, 2), (40, 12, 8, 2)),
    "Neural ODE, steps": ("ode", (8, 8, 24, 50), (8, 8, 24, 500)),
    "Uneven LSTM, batch": ("uneven", (8, 16, 32, 50), (80, 16, 32, 50)),
    "Recommender, rows": ("recommender", (64, 10_000, 32), (64, 100_000, 32)),
}


def first_calls(problem, path):
    """Seconds for each call, the first time that it is made on a new program."""
    start, loss, feed = time.perf_counter(), built(*problem), problem[1]
    program, times = loss.program, {"Build": time.perf_counter() - start}
    fetches = [loss]
    calls = {
        "Backward": lambda: fetches.extend(g for _, g in fl.append_backward(loss)),
        "First run": lambda: fl.Executor().run(program, feed, fetches),
        "Compile": lambda: fl.Executor(backend="compiled").run(program, feed, fetches),
        "Trace": lambda: fl.trace(loss, feed),
        "Check": lambda: fl.check_gradients(loss, feed).raise_if_failed(),
        "Diagnose": lambda: fl.diagnose(loss, feed).raise_if_failed(),
        "Draw": program.to_svg,
        "Save": lambda: fl.save(program, path),
        "Load": lambda: fl.load(path),
    }
    return times | {name: once(call) for name, call in calls.items()}


def best_of_three(model, sizes, path):
    tries = [first_calls(MODELS[model](*sizes), path) for _ in range(3)]
    return {name: min(times[name] for times in tries) for name in tries[0]}


def starting(*arguments):
    command = [sys.executable, *arguments]
    return min(
        once(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        for _ in range(5)
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.fluidnb")
        columns = [
            [best_of_three(model, sizes, path) for sizes in both] for model, *both in CASES.values()
        ]
    rows = [
        [call, *(f"{duration(a[call])} ({b[call] / a[call]:.1f}x)" for a, b in columns)]
        for call in columns[0][0]
    ]
    print_table("First calls, and their growth at ten times the size", ["Call", *CASES], rows)
    imports = [(name, duration(starting("-c", f"import {name}"))) for name in ("numpy", "fluidnb")]
    print_table("Starting Python and importing", ["Package", "Time"], imports)
