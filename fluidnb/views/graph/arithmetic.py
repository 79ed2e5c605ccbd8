"""The inside of an opened grad op: the ops of its rule, flowing the way that its lane does."""

from collections.abc import Sequence

from fluidnb.program import Operator, Variable
from fluidnb.views.graph.layered import Allowance, Box, Tier, Wire, arrange
from fluidnb.views.graph.shapes import Arrow, Node
from fluidnb.views.names import Names

MAX_OPS = 200
_TOP, _MARGIN = 30.0, 10.0


def can_open(op: Operator) -> bool:
    return op.body is not None and len(op.body.block.ops) <= MAX_OPS


class Arithmetic:
    def __init__(self, owner: Node, names: Names, allowance: Allowance) -> None:
        op = owner.ops[0]
        assert op.body is not None
        block = op.body.block
        self._owner = owner
        self._nodes: dict[Box, Node] = {}
        self._wires: list[Wire] = []
        self._sources: dict[Variable, Box] = {}
        for inner in block.ops:
            self._sources |= dict.fromkeys(
                inner.outputs, self._add(inner.type, inner.inputs, names)
            )
        for result, output in zip(block.outputs, op.outputs, strict=True):
            self._add(names(output), [result], names).tier = Tier.BOTTOM
        self._size = arrange([*self._nodes], self._wires, allowance)
        owner.width = max(owner.width, self._size[0] + 2 * _MARGIN)
        owner.height = self._size[1] + _TOP + _MARGIN

    def _add(self, title: str, inputs: Sequence[Variable], names: Names) -> Box:
        for variable in inputs:
            if variable not in self._sources:
                shown = names(variable) if variable.kind == "constant" else variable.name
                self._sources[variable] = self._add(shown, [], names)
        node = Node("inner", self._owner.key, title)
        box = Box(node.width / 2, node.width / 2, node.height)
        self._nodes[box] = node
        for source in dict.fromkeys(self._sources[variable] for variable in inputs):
            self._wires.append(Wire(source, source, box))
        return box

    def placed(self, upwards: bool) -> tuple[list[Node], list[Arrow]]:
        """Its nodes and arrows, once the owner has its place."""
        owner, (width, height) = self._owner, self._size

        def at(x: float, y: float) -> tuple[float, float]:
            return owner.centre[0] - width / 2 + x, owner.y + _TOP + (height - y if upwards else y)

        for box, node in self._nodes.items():
            node.lane = owner.lane
            node.centre_on(*at(box.x, box.y + box.height / 2))
        return [*self._nodes.values()], [
            Arrow(
                "inner",
                self._nodes[wire.source],
                self._nodes[wire.target],
                [at(*point) for point in wire.route],
                owner.ops[0],
            )
            for wire in self._wires
        ]
