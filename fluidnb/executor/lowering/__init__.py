"""From a program's ops to a simpler program of primitives, for any back end.

Inline, fold constants, share common work, move work out of loops, and prune.
"""

from fluidnb.executor.lowering.builder import TAP
from fluidnb.executor.lowering.inlining import Lowered, Options, Tap, lower

__all__ = ["TAP", "Lowered", "Options", "Tap", "lower"]
