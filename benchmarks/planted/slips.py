"""Custom ops with rules as people mistype them. The cases are model-written.

Each has a kernel, its right rule, and slips as (right text, what was typed instead).
"""

from typing import NamedTuple

import numpy as np

import fluidnb as fl


class Case(NamedTuple):
    inputs: str  # names, all of shape (batch, 6), but for `w` (6, 6) and `b` (6,)
    kernel: str
    rule: str
    slips: list[tuple[str, str]]


_ROW = "axis=-1, keepdims=True"
_BETA = "fl.sigmoid(b * x)"
_INNER = "0.79788456 * (x + 0.044715 * x**3)"
_RMS = f"fl.sqrt(fl.mean(x * x, {_ROW}) + 1e-3)"

CASES = {
    "swish": Case(
        "x, b",
        "x / (1 + xp.exp(-b * x))",
        f"dy * ({_BETA} + b * y * (1 - {_BETA})), dy * x * y * (1 - {_BETA})",
        [("b * y", "y"), ("dy * x * y", "dy * y"), ("b * x", "x"), (f"{_BETA} + ", "")],
    ),
    "tanh_gelu": Case(
        "x",
        f"0.5 * x * (1 + xp.tanh({_INNER}))",
        f"dy * (0.5 * (1 + fl.tanh({_INNER})) + 0.5 * x * (1 - fl.tanh({_INNER}) ** 2)"
        " * 0.79788456 * (1 + 3 * 0.044715 * x**2))",
        [("3 * 0.044715", "0.044715"), ("x**2", "x**3"), ("+ 0.5 * x *", "+ x *"), (") ** 2", ")")],
    ),
    "bent": Case(
        "x",
        "(xp.sqrt(x * x + 1) - 1) / 2 + x",
        "dy * (x / (2 * fl.sqrt(x * x + 1)) + 1)",
        [("(2 * fl.sqrt(x * x + 1))", "2 * fl.sqrt(x * x + 1)"), (") + 1)", "))"), ("fl.sqrt", "")],
    ),
    "hard_sigmoid": Case(
        "x",
        "xp.clip(x / 2 + 0.5, 0, 1)",
        "dy * fl.where((x > -1) & (x < 1), 0.5, 0)",
        [("&", "|"), ("(x > -1)", "(x > 0)"), ("(x > -1) & (x < 1)", "(y > -1) & (y < 1)")],
    ),
    "hypot": Case(
        "x, t",
        "xp.sqrt(x * x + t * t + 0.1)",
        "dy * x / y, dy * t / y",
        [("x / y", "x * y"), ("t / y", "t / (2 * y)"), ("x / y", "x / y**2"), ("t / y", "x / y")],
    ),
    "smooth_max": Case(
        "x, t",
        "xp.log(xp.exp(x) + xp.exp(t))",
        "dy * fl.exp(x - y), dy * fl.exp(t - y)",
        [("exp(x - y)", "exp(x) / y"), ("x - y", "x - t"), ("t - y", "y - t"), ("x - y", "x")],
    ),
    "angle": Case(
        "x, t",
        "xp.arctan(x / (2 + t * t))",
        "dy * fl.cos(y) ** 2 / (2 + t * t), -dy * fl.sin(2 * y) * t / (2 + t * t)",
        [("cos(y) ** 2", "cos(y)"), ("cos", "sin"), ("2 * y", "y"), (") * t /", ") /")],
    ),
    "highway": Case(
        "x, t, g",
        "t + (x - t) / (1 + xp.exp(-g))",
        "dy * fl.sigmoid(g), dy * (1 - fl.sigmoid(g)), dy * (y - t) * (1 - fl.sigmoid(g))",
        [("(y - t)", "(x - t)"), ("(y - t)", "y"), ("dy * (1 - fl.sigmoid(g)),", "dy,")],
    ),
    "rms_norm": Case(
        "x, b",
        f"(1 + b) * x / xp.sqrt(xp.mean(x * x, {_ROW}) + 1e-3)",
        f"(dy * (1 + b) - x * fl.mean(dy * y, {_ROW}) / {_RMS}) / {_RMS}, dy * x / {_RMS}",
        [
            ("dy * (1 + b)", "dy"),
            (" + 1e-3", ""),
            ("mean(dy * y", "mean(dy"),
            (f"dy * x / {_RMS}", "dy * y"),
            ("- x *", "- y *"),
        ],
    ),
    "tempered_softmax": Case(
        "x",
        f"xp.exp(x / 0.7) / xp.sum(xp.exp(x / 0.7), {_ROW})",
        f"y * (dy - fl.sum(dy * y, {_ROW})) / 0.7",
        [("sum(dy * y", "sum(dy"), ("dy - ", "dy + "), ("y * (dy", "x * (dy"), ("=-1", "=None")],
    ),
    "quadratic": Case(
        "x, w",
        "x * (x @ w)",
        "dy * (x @ w) + (dy * x) @ w.T, x.T @ (dy * x)",
        [
            (" + (dy * x) @ w.T", ""),
            ("x.T @ (dy * x)", "x.T @ dy"),
            ("(dy * x) @ w.T", "x * (dy @ w.T)"),
            ("(x @ w)", "y"),
        ],
    ),
    "running_mean": Case(
        "x",
        "xp.cumsum(x, -1) / xp.arange(1, 7)",
        "fl.flip(fl.cumsum(fl.flip(dy / fl.arange(1, 7), -1), -1), -1)",
        [
            (" / fl.arange(1, 7)", ""),
            ("fl.flip(fl.c", "fl.roll(fl.c"),
            (", -1), -1), -1)", ", 0), 0), 0)"),
        ],
    ),
}


def check(case, slip=None):
    """The report on a small RNN whose cell has this op, with the slip made in its rule."""
    inputs, kernel, rule, _ = case
    op = fl.op(name="custom")(eval(f"lambda xp, {inputs}: {kernel}"))
    op.gradient(eval(f"lambda dy, y, {inputs}: ({rule.replace(*slip) if slip else rule})"))
    with fl.Program():
        frames, u = fl.data("frames", ("time", "batch", 6)), fl.parameter("u", (6, 6))
        shared = {"w": fl.parameter("w", (6, 6)), "b": fl.parameter("b", (6,))}

        def step(frame, h):
            values = {"x": frame @ u + h, "t": h @ u + frame, "g": frame - h @ u, **shared}
            h = fl.tanh(op(*(values[name] for name in inputs.split(", "))))
            return h, h

        loss = fl.mean(fl.recurrent(step, frames, fl.zeros(("batch", 6)))[0] ** 2)
    return fl.check_gradients(loss, {"frames": np.random.default_rng(0).normal(size=(8, 4, 6))})
