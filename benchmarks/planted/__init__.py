"""Seeded programs, right or with one planted fault, for testing gradient checkers.

`chains` are written once for fluidnb, PyTorch and JAX. `existing` plants the same faults in the
book's models and in random programs with nested loops and branches.
"""
