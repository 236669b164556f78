"""Keeps the rounding of a GEMM's operand out of the float32 outputs that the same value goes into."""

from collections.abc import Collection
from dataclasses import replace

from kforge.compiler.ir import Edge, Graph, Kind, Node, Number
from kforge.compiler.ir.graph import PRODUCTS, node
from kforge_toolchain.task import DType, Task

_NARROW = (DType.FLOAT16, DType.BFLOAT16)


def with_own_copies(task: Task, graph: Graph, unstored: Collection[Node]) -> Graph:
    """An operand is stored in the task's type. A residual stream or a bias's gradient must not read it from there."""
    exact = _exact(task, graph) - {*unstored, *graph.outputs.values()} if task.dtype in _NARROW else set()
    new, names = dict[Node, Node](), dict[Node, str]()

    def renewed(edge: Edge, reader: Node) -> Edge:
        source, own = edge.node, new[edge.node]
        while source.kind is Kind.VIEW:
            source = source.operands[0].node
        if reader.kind in PRODUCTS and source in exact and source.kind is not Kind.INPUT:
            own = node(Kind.MAP, "copy", own.number, own.shape, [Edge(own, tuple(range(len(own.shape))))])
            names[own] = f"{graph.names.get(source, 'operand')}_rounded"
        return edge._replace(node=own)

    for old in graph.nodes:
        new[old] = old.reading(renewed(edge, old) for edge in old.operands)
    if not names:
        return graph
    rebuilt = graph.rebuilt(new)
    return replace(rebuilt, names={**names, **rebuilt.names})


def _exact(task: Task, graph: Graph) -> set[Node]:
    """The values that go into a float32 output by steps that PyTorch would all keep in float32."""
    wide = _wide(graph)
    found = wide & {graph.outputs[each.name] for each in task.outputs if each.dtype is DType.FLOAT32}
    for each in reversed(graph.nodes):
        if each in found:
            found |= wide & {edge.node for edge in each.operands}
    return found


def _wide(graph: Graph) -> set[Node]:
    """What the checker holds to float32's precision: all that is made of float32 inputs alone, or is added to such."""
    wide, narrow = set[Node](), set[Node]()
    for each in (each for each in graph.nodes if each.number is Number.FLOAT):
        operands = {edge.node for edge in each.operands}
        is_sum = each.kind is Kind.SCATTER or (each.kind is Kind.MAP and each.op in ("add", "subtract"))
        if each.kind in PRODUCTS or each.storage in _NARROW or (operands & narrow and not (is_sum and operands & wide)):
            narrow.add(each)
        elif each.kind is Kind.INPUT or operands & wide:
            wide.add(each)
    return wide
