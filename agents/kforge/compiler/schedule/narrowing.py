"""Keeps a value's rounding for a GEMM or a 16-bit output out of the float32 outputs that it also goes into."""

from collections.abc import Collection
from dataclasses import replace

from kforge.compiler.ir import Edge, Graph, Kind, Node, Number, views
from kforge.compiler.ir.graph import PRODUCTS
from kforge_toolchain.task import DType, Task

_NARROW = (DType.FLOAT16, DType.BFLOAT16)


def with_own_copies(task: Task, graph: Graph, unstored: Collection[Node]) -> Graph:
    """A GEMM's operand is stored in 16 bits, as some outputs are. A residual stream must not be read from there."""
    if task.dtype not in _NARROW:
        return graph
    exact = {x for x in _exact(task, graph) if x.kind is not Kind.INPUT and x not in unstored}
    if not exact:
        return graph
    outputs = {graph.outputs[each.name]: each for each in task.outputs}
    narrow = {x: each.name for x, each in outputs.items() if each.dtype in _NARROW and x in exact}
    new, copies, names = dict[Node, Node](), dict[Node, Node](), dict[Node, str]()

    def copy(old: Node) -> Node:
        own = copies[old] = views.copy(views.whole(new[old]), range(len(old.shape))).node
        names[own] = narrow.get(old) or f"{graph.names.get(_viewed(old), 'operand')}_rounded"
        return own

    def renewed(edge: Edge, reader: Node) -> Edge:
        source = _viewed(edge.node)
        is_rounded = reader.kind in PRODUCTS and source in exact and (source in narrow or source not in outputs)
        return edge._replace(node=copy(edge.node) if is_rounded else new[edge.node])

    for old in graph.nodes:
        new[old] = old.reading(renewed(edge, old) for edge in old.operands)
    for old, name in narrow.items():
        names[new[old]] = f"{name}_exact"
        copy(old)
    if not copies:
        return graph
    rebuilt = graph.rebuilt(new | {old: copies[old] for old in narrow})
    return replace(rebuilt, names={**names, **rebuilt.names})


def _viewed(each: Node) -> Node:
    while each.kind is Kind.VIEW:
        each = each.operands[0].node
    return each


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
