"""A program in Graphviz's DOT language: every op, unfolded, with names only in labels."""

import graphviz

from fluidnb.program import Block, Operator, Program, Variable
from fluidnb.views.graph.shapes import shape_text
from fluidnb.views.markup import writable
from fluidnb.views.names import Names

_FILLS = {"forward": "#e3eefc", "backward": "#fdeedb", "optimize": "#e2f3ec"}


def to_dot(program: Program) -> str:
    """Every op of `program` as DOT text, with a cluster for each sub-block."""
    writer = _Writer(program)
    writer.block(writer.graph, program.blocks[0])
    writer.graph.edges(writer.edges)
    return str(writer.graph.source)


def _label(*lines: str) -> str:
    # Graphviz reads backslash escapes and HTML entities even in a plain label.
    plain = (writable(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
    return str(graphviz.nohtml("\\n".join(plain)))


class _Writer:
    def __init__(self, program: Program) -> None:
        style = {"shape": "box", "style": "rounded,filled", "fontname": "monospace"}
        self.graph = graphviz.Digraph("program", node_attr=style)
        self.edges: dict[tuple[str, str], None] = {}
        self._names = Names(program)
        self._ids: dict[Operator | Variable, str] = {}
        for variable in program.variables.values():
            if variable.kind in ("data", "parameter"):
                self._source(variable, self.graph)

    def block(self, graph: graphviz.Digraph, block: Block) -> None:
        for variable in block.inputs:
            self._source(variable, graph)
        for op in block.ops:
            if op.backward and op.backward.superseded:
                continue
            results = [f"{self._names(v)}: {shape_text(v)}" for v in op.outputs]
            own = self._ids[op] = f"n{len(self._ids)}"
            graph.node(own, _label(op.type, *results), fillcolor=_FILLS[op.role])
            for inner in op.blocks:
                with graph.subgraph(name=f"cluster_{inner.idx}") as cluster:
                    cluster.attr(label=_label(f"{op.type}: block {inner.idx}"), style="dashed")
                    self.block(cluster, inner)
            for variable in (*op.inputs, *(v for inner in op.blocks for v in inner.outputs)):
                self.edges[self._source(variable, self.graph), own] = None

    def _source(self, variable: Variable, graph: graphviz.Digraph) -> str:
        if variable.op is not None and variable.op in self._ids:
            return self._ids[variable.op]
        if variable not in self._ids:
            own = self._ids[variable] = f"n{len(self._ids)}"
            label = _label(self._names(variable), f"{variable.kind} {shape_text(variable)}")
            graph.node(own, label, shape="ellipse", fillcolor="#f3f4f6")
        return self._ids[variable]
