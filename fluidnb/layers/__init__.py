"""Layers: functions that declare parameters and add the ops that use them.

Each works in a name scope of its own, and its parameters take the input's dtype. Two calls with
the same `name` share their parameters; a call without one gets new parameters.
"""
# ruff: noqa: F403

from fluidnb.layers import initializers as initializers
from fluidnb.layers.feedforward import *
from fluidnb.layers.recurrence import *
from fluidnb.ops.publishing import ARGUMENTS, publish

_ARGUMENTS = ARGUMENTS | {
    "act": 'The activation: a function, or the name of an op such as "relu".',
    "bias": "Whether a learned bias is added.",
    "initializer": "What draws the first weights; see fl.initializers.",
    "name": "The prefix of its parameters. Calls with one name share them.",
    "lengths": "Each row's number of real steps. Past it the state stays, and outputs are zero.",
    "initial_state": "(layers * directions, batch, size), like the final one. Zeros by default.",
    "layers": "How many are stacked, each reading the outputs of the one before.",
    "bidirectional": "Whether a second pass reads each row from its end.",
    "dropout": "The rate of the dropout between stacked layers.",
}
__all__ = ["initializers", *publish(globals(), _ARGUMENTS)]


def __dir__() -> list[str]:
    return __all__
