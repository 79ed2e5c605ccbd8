"""The same models in fluidnb, PyTorch and JAX, each timed in a process of its own.

A model is written once, over a small namespace `xp` that each framework's module provides.
"""
