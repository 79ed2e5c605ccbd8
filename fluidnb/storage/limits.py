"""How large a file may be. Each limit is far above real use, and is checked before the work."""

from typing import NamedTuple

from fluidnb.program import FileError
from fluidnb.program.program import MAX_BLOCK_DEPTH


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, count: int) -> None:
        if count > self.most:
            raise FileError(
                f"It is over the limit of {self.most:,} {self.what}.",
                "Use a smaller program, with loops in place of repeated ops.",
            )


FILE_BYTES = Limit(2**36, "bytes in a file")
GRAPH_BYTES = Limit(2**28, "bytes in a graph, without its arrays")
OPS = Limit(2_000_000, "ops")
NESTING = Limit(MAX_BLOCK_DEPTH, "levels of loops and branches")
ORDER = Limit(32, "orders of derivative")
BODY_DEPTH = Limit(64, "levels of grad ops inside grad ops")
FORMULA_WORK = Limit(20_000_000, "steps to work out the formulas of sizes")
