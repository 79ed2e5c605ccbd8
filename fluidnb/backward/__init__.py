"""Backward generation: grad ops for every op between the parameters and the loss."""

from fluidnb.backward.generate import append_backward, gradients

__all__ = ["append_backward", "gradients"]
