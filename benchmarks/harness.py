"""Timing and tables for the benchmarks."""

import importlib
import importlib.util
import math
import time


def peer(name):
    """A peer's module, or None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def side_by_side(*functions, rounds=3, seconds=0.1):
    """Each function's best time. They take turns, so a noisy moment is not one side's alone."""
    best = [math.inf] * len(functions)
    for _ in range(rounds):
        for place, function in enumerate(functions):
            time.sleep(0.02)  # the other side's threads spin for a while after their work
            function()
            end = time.perf_counter() + seconds
            best[place] = min(best[place], once(function))
            while time.perf_counter() < end:
                best[place] = min(best[place], once(function))
    return best


def duration(seconds):
    if seconds is None:
        return "-"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def print_table(title, header, rows):
    """A Markdown table, printed row by row as `rows` yields them."""
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
