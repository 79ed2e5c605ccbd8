"""Layers: functions that declare parameters and add the ops that use them.

Each works in a name scope of its own, and its parameters take the input's dtype. Two calls with
the same `name` share their parameters; a call without one gets new parameters.
"""

from fluidnb.layers import initializers
from fluidnb.layers.feedforward import (
    batch_norm,
    conv2d,
    embedding,
    fc,
    layer_norm,
    multi_head_attention,
)
from fluidnb.layers.recurrence import gru, gru_cell, lstm, lstm_cell, rnn, rnn_cell

__all__ = [
    "batch_norm",
    "conv2d",
    "embedding",
    "fc",
    "gru",
    "gru_cell",
    "initializers",
    "layer_norm",
    "lstm",
    "lstm_cell",
    "multi_head_attention",
    "rnn",
    "rnn_cell",
]
