"""The program in tests/data/version-1.fluidnb, which every later release must open.

Never write that file again: a new format version gets a new file beside it.
"""

from pathlib import Path

import numpy as np

import fluidnb as fl

PATH = Path(__file__).parents[1] / "data" / "version-1.fluidnb"
FEED = {
    "x": np.sin(np.arange(24.0)).reshape(4, 3, 2),
    "lengths": [4, 0, 2],
    "label": [1, 0, 2],
}
# What the program that was saved gave next: its loss in evaluation, then in three more steps.
RECORDED = [1.4659296958527008, 1.2178252948717665, 1.0770527358541173, 0.9472128738376191]


def build():
    """A loop with lengths, a branch, a while loop and dropout, after two steps of Adam."""
    with fl.Program(seed=1) as program:
        x = fl.data("x", ("time", "batch", 2), "float64")
        lengths, label = (fl.data(name, ("batch",), "int64") for name in ("lengths", "label"))
        with fl.name_scope("cell"):
            w, b = fl.parameter("w", (5, 3), "float64"), fl.parameter("b", (3,), "float64")

            def step(x_t, h):
                h = fl.tanh(fl.concatenate([x_t, h], axis=1) @ w + b).named("h")
                return h, h

            states, last = fl.recurrent(step, x, fl.zeros(("batch", 3)), lengths, reverse=True)
        h = fl.dropout(last + states[::2].mean(axis=0), 0.25)
        h = fl.cond(lengths.max() > 2, lambda: h * np.array([1.0, 2.0, 3.0]), lambda: -h)
        _, h = fl.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, fl.sin(s[1]) + b), (0, h))
        loss = fl.mean(fl.softmax_cross_entropy(h, label)).named("loss")
    fl.optimizer.Adam(0.05).minimize(loss)
    train(program, 2)
    return program


def train(program, steps):
    return [fl.Executor().run(program, FEED, ["update"])[0].item() for _ in range(steps)]
